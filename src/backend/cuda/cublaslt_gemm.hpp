// One matrix product on cuBLASLt, in tilepipe's terms.
#pragma once

#include <cstddef>
#include <optional>

#include "tilepipe/operations.hpp"

namespace tilepipe::gpu {

/// What cuBLASLt recommends for Hopper and Blackwell.
inline constexpr std::size_t kGemmWorkspaceBytes = std::size_t{32} << 20;

/// out = gelu_tanh(x * weight^T + residual + bias), with FP32 sums throughout. Every pointer is
/// 16-byte aligned. Only the weight may be column-major, and only the residual may be `out`.
struct Gemm {
  DType dtype = DType::kBFloat16;
  ConstMatrix x = {};
  ConstMatrix weight = {};
  std::optional<ConstMatrix> residual = std::nullopt;
  const void* bias = nullptr;
  bool gelu_tanh = false;
  Matrix out = {};
};

/// Whether the heuristic knows a kernel for the product. The GPU must be current.
bool is_supported(const Gemm& gemm, const Execution& execution);

/// Runs the heuristic's candidate of this rank, or its first if it has fewer. `workspace` holds
/// kGemmWorkspaceBytes and is aligned to 256 bytes.
void run_gemm(const Gemm& gemm, const Execution& execution, int candidate, void* workspace);

}  // namespace tilepipe::gpu
