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

/// Of one matrix of these bytes, which need not be valid yet.
inline ScaleGrid scale_grid(Recipe recipe, const auto& bytes) {
  return scale_grid(
      recipe, std::clamp<std::int64_t>(bytes.rows, 0, kMaxExtent),
      std::clamp<std::int64_t>(bytes.columns, 0, kMaxExtent) * traits(recipe).values_per_byte());
}

/// Replaces kDenseStride, which only the public functions take.
template <typename AnyScales, typename Bytes>
AnyScales with_strides(AnyScales scales, const Bytes& bytes) {
  const auto fill = [](auto& array, std::int64_t row_stride, std::int64_t matrix_stride) {
    if (array.row_stride == kDenseStride) array.row_stride = row_stride;
    if (array.matrix_stride == kDenseStride) array.matrix_stride = matrix_stride;
  };
  const auto [rows, columns] = scale_grid(scales.recipe, bytes);
  fill(scales, columns, rows * columns);
  if (traits(scales.recipe).has_global_scale) {
    const auto stride = std::clamp<std::int64_t>(scales.secondary.row_stride, 0, kMaxExtent);
    fill(scales.secondary, 0, stride == 0 ? 1 : rows * stride);
  } else {
    fill(scales.secondary, columns, rows * columns);
  }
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
inline std::int64_t bytes_per_scale(const ConstScales& scales) {
  return traits(scales.recipe).scale_bytes(scales.scale_type);
}

/// The scales of the stored matrix, down to those of the weight's last row.
ConstMatrix scale_view(const ConstMatrix& weight, const WeightScales& scales);

/// The same for its zero points or global scales. It is empty if the weight has neither.
ConstMatrix secondary_view(const ConstMatrix& weight, const WeightScales& scales);

/// Views of 16-bit elements that cover the scales of `count` weights, and what lies beside them.
std::array<ConstMatrix, 2> memory_of_scales(const ConstMatrix& weight, const WeightScales& scales,
                                            std::int64_t count = 1);
/// The same for one weight with its scales, if it has any.
std::array<ConstMatrix, 3> memory_of(const ConstMatrix& weight,
                                     const std::optional<WeightScales>& scales);

/// Takes room for the 16-bit values, and notes the step that writes them.
ConstMatrices expand(const ConstMatrices& bytes, const ConstScales& scales, DType dtype,
                     Arena& arena, Expansions& expansions);

/// Makes a dense layer a 16-bit one.
void expand(Layer& layer, DType dtype, Arena& arena, Expansions& expansions);

}  // namespace tilepipe
