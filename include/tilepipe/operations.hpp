// The operations. On a GPU each behaves like a kernel launch: it is ordered on the given stream,
// never synchronises the host and can be captured in a graph. On the CPU it returns when done.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "tilepipe/options.hpp"
#include "tilepipe/scales.hpp"
#include "tilepipe/types.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to.

namespace tilepipe {

/// Where and how a call runs.
struct Execution {
  Device device = Device::cpu();
  CUstream_st* stream = nullptr;
  Workspace workspace = {};
  Options options = {};
};

/// out = residual + down(act(gate(n)) * up(n)), or down(act(up(n))) without a gate. n is x, or with
/// a `norm_weight`, x / sqrt(mean(x * x) + norm_eps) * norm_weight for each token.
/// Weights are [out, in]. `out` may be `x` or `residual` itself; any other overlap is refused.
struct MlpArguments {
  DType dtype = DType::kBFloat16;
  ConstMatrix x = {};     ///< [tokens, hidden]
  ConstMatrix up = {};    ///< [intermediate, hidden]
  ConstMatrix down = {};  ///< [outputs, intermediate]
  Activation activation = Activation::kIdentity;
  std::optional<ConstMatrix> gate = std::nullopt;
  std::optional<ConstVector> up_bias = std::nullopt;
  std::optional<ConstVector> gate_bias = std::nullopt;
  std::optional<ConstVector> down_bias = std::nullopt;
  std::optional<ConstMatrix> residual = std::nullopt;
  Matrix out = {};                                        ///< [tokens, outputs]
  std::optional<ConstVector> norm_weight = std::nullopt;  ///< [hidden]
  float norm_eps = 1e-6F;
  /// A weight that has scales is quantised: its view is of bytes, and its strides count bytes.
  std::optional<ConstScales> up_scales = std::nullopt;
  std::optional<ConstScales> gate_scales = std::nullopt;
  std::optional<ConstScales> down_scales = std::nullopt;
  GateClamp clamp = {};
};

/// out = w[n-1](act(... act(w[0](x)))) for 1 to 8 weights, each [out, in].
struct ChainArguments {
  DType dtype = DType::kBFloat16;
  ConstMatrix x = {};
  std::span<const ConstMatrix> weights = {};
  Activation activation = Activation::kIdentity;
  Matrix out = {};
  /// Empty, or one for each weight, as in MlpArguments.
  std::span<const std::optional<ConstScales>> scales = {};
};

/// The bytes of workspace that the call needs; `execution.workspace` is ignored. The same bytes
/// also serve any smaller token count.
std::size_t workspace_size(const MlpArguments& arguments, const Execution& execution);
std::size_t workspace_size(const ChainArguments& arguments, const Execution& execution);

void mlp(const MlpArguments& arguments, const Execution& execution);
void chain(const ChainArguments& arguments, const Execution& execution);

/// Waits for every GPU that tilepipe has used, then throws TimeoutError, once, if a call missed its
/// deadline. Another thread's miss is still thrown to that thread too.
void check();

/// GPU 0 where this build can use one, and otherwise the CPU.
Device default_device();

}  // namespace tilepipe
