// Mixture-of-experts blocks and grouped GEMMs. They behave as the calls in operations.hpp do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "tilepipe/operations.hpp"

namespace tilepipe {

/// A read-only view of `count` matrices of one shape. Strides count elements.
struct ConstMatrices {
  const void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t matrix_stride = rows * columns;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;
};

enum class IdType : std::uint8_t { kInt32, kInt64 };

/// out[t] is the sum over j of expert_weights[t, j] times the MLP of expert expert_ids[t, j] on
/// x[t]. An id below 0 or from `experts` up adds nothing, and a repeated one counts each time.
struct MoeArguments {
  DType dtype = DType::kBFloat16;
  ConstMatrix x = {};               ///< [tokens, hidden]
  ConstMatrices gate_up = {};       ///< [experts, 2 * intermediate, hidden], the gate first
  ConstMatrices down = {};          ///< [experts, outputs, intermediate]
  ConstMatrix expert_ids = {};      ///< [tokens, top_k] of `id_type`
  ConstMatrix expert_weights = {};  ///< [tokens, top_k] of `dtype`, or of FP32
  IdType id_type = IdType::kInt32;
  bool has_fp32_weights = false;
  Activation activation = Activation::kSilu;
  /// Without a gate, `gate_up` holds only up's rows.
  bool gated = true;
  /// The rows of `gate_up` alternate: gate, up, gate, up.
  bool interleaved = false;
  GateClamp clamp = {};
  std::optional<ConstMatrix> gate_up_bias = std::nullopt;  ///< [experts, rows of gate_up]
  std::optional<ConstMatrix> down_bias = std::nullopt;     ///< [experts, outputs]
  Matrix out = {};  ///< [tokens, outputs]. It may be `x` itself.
  /// A weight that has scales is quantised: its view is of bytes, and its strides count bytes.
  std::optional<ConstScales> gate_up_scales = std::nullopt;
  std::optional<ConstScales> down_scales = std::nullopt;
  /// Of 32-bit integers. With it an id stands for expert expert_map[id], and one outside the map
  /// adds nothing.
  std::optional<ConstVector> expert_map = std::nullopt;
  /// A token's weight multiplies its input rather than the expert's result. `top_k` must be 1.
  bool weights_on_input = false;
  /// FP32, [tokens, 1] or with a column for each 128 of x's. With these `x` is a view of E4M3
  /// bytes, which `out` must not overlap.
  std::optional<ConstMatrix> x_scales = std::nullopt;
};

/// outs[i] = weights[i](inputs[i]), each with its own sizes. Weights are [out, in]. An output may
/// be its own input, and must be apart from everything else.
struct GroupedGemmArguments {
  DType dtype = DType::kBFloat16;
  std::span<const ConstMatrix> inputs = {};
  std::span<const ConstMatrix> weights = {};
  std::span<const Matrix> outs = {};
  /// Empty, or one for each weight. A quantised one is expanded in the workspace on each call.
  std::span<const std::optional<ConstScales>> scales = {};
};

/// For moe, the same bytes serve any routing and any smaller token count.
std::size_t workspace_size(const MoeArguments& arguments, const Execution& execution);
std::size_t workspace_size(const GroupedGemmArguments& arguments, const Execution& execution);

void moe(const MoeArguments& arguments, const Execution& execution);
void grouped_gemm(const GroupedGemmArguments& arguments, const Execution& execution);

}  // namespace tilepipe
