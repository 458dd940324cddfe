// The memory of a quantised weight, and its 16-bit copy for a route that cannot multiply it.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "core/arena.hpp"
#include "core/chain.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe {

using Expansions = std::vector<DequantizeArguments>;

/// Replaces kDenseStride, which only the public functions take. `bytes` need not be valid yet.
template <typename AnyScales, typename Bytes>
AnyScales with_strides(AnyScales scales, const Bytes& bytes) {
  const ScaleGrid grid =
      scale_grid(scales.recipe, std::clamp<std::int64_t>(bytes.rows, 0, kMaxExtent),
                 std::clamp<std::int64_t>(bytes.columns, 0, kMaxExtent));
  if (scales.row_stride == kDenseStride) scales.row_stride = grid.columns;
  if (scales.matrix_stride == kDenseStride) scales.matrix_stride = grid.rows * grid.columns;
  return scales;
}

/// `weight` is the stored matrix, or the first of a stack.
inline std::optional<WeightScales> weight_scales(const std::optional<ConstScales>& scales,
                                                 const ConstMatrix& weight) {
  return scales ? std::optional(WeightScales{with_strides(*scales, weight)}) : std::nullopt;
}

/// The size of an element of the weight's view.
inline std::int64_t storage_bytes(const std::optional<WeightScales>& scales) {
  return traits(main_loop_of(scales)).storage_bytes();
}

inline std::int64_t bytes_per_scale(Recipe recipe) {
  return traits(recipe).scale_bytes();
}

/// The scales of the stored matrix, down to those of the weight's last row.
ConstMatrix scale_view(const ConstMatrix& weight, const WeightScales& scales);

/// Views of 16-bit elements that cover a weight and its scales, if it has any.
std::array<ConstMatrix, 2> memory_of(const ConstMatrix& weight,
                                     const std::optional<WeightScales>& scales);

/// Takes room for the 16-bit values, and notes the step that writes them.
ConstMatrices expand(const ConstMatrices& bytes, const ConstScales& scales, DType dtype,
                     Arena& arena, Expansions& expansions);

/// Makes a dense layer a 16-bit one.
void expand(Layer& layer, DType dtype, Arena& arena, Expansions& expansions);

}  // namespace tilepipe
