#include "core/quantized_weight.hpp"

#include "core/quantization.hpp"
#include "core/view.hpp"

namespace tilepipe {

ConstMatrix scale_view(const ConstMatrix& weight, const WeightScales& scales) {
  if (is_empty(weight)) return {};
  const ConstScales& stored = scales.scales;
  const ScaleGrid grid =
      scale_grid(stored.recipe, scales.first_row + (weight.rows - 1) * scales.row_step + 1,
                 inputs_of(weight, scales));
  return {stored.data, grid.rows, grid.columns, stored.row_stride, stored.column_stride};
}

ConstMatrix secondary_view(const ConstMatrix& weight, const WeightScales& scales) {
  const FormatTraits format = traits(scales.scales.recipe);
  const auto& [data, row_stride, column_stride, matrix_stride] = scales.scales.secondary;
  if (data == nullptr && !format.has_global_scale) return {};
  const ConstMatrix grid = scale_view(weight, scales);
  return {data, grid.rows, format.has_global_scale ? 1 : grid.columns, row_stride, column_stride};
}

std::array<ConstMatrix, 2> memory_of_scales(const ConstMatrix& weight, const WeightScales& scales,
                                            std::int64_t count) {
  const ConstScales& stored = scales.scales;
  return {
      extent_of(scale_view(weight, scales), bytes_per_scale(stored), count, stored.matrix_stride),
      extent_of(secondary_view(weight, scales), traits(stored.recipe).secondary_bytes(), count,
                stored.secondary.matrix_stride)};
}

std::array<ConstMatrix, 3> memory_of(const ConstMatrix& weight,
                                     const std::optional<WeightScales>& scales) {
  if (!scales) return {weight};
  const auto [first, second] = memory_of_scales(weight, *scales);
  return {extent_of(weight, 1), first, second};
}

ConstMatrices expand(const ConstMatrices& bytes, const ConstScales& scales, DType dtype,
                     Arena& arena, Expansions& expansions) {
  const Matrix all =
      arena.take_matrix(bytes.count * bytes.rows, inputs_of(bytes, WeightScales{scales}));
  const Matrices out{
      all.data, bytes.count, bytes.rows, all.columns, bytes.rows * all.row_stride, all.row_stride};
  if (!is_empty(all)) {
    expansions.push_back({bytes, scales, wide_type(dtype), out});
  }
  return out;
}

void expand(Layer& layer, DType dtype, Arena& arena, Expansions& expansions) {
  const auto expand_one = [&](ConstMatrix& weight, std::optional<WeightScales>& scales) {
    if (!scales) return;
    ConstScales of_one_matrix = scales->scales;
    of_one_matrix.matrix_stride = of_one_matrix.secondary.matrix_stride = 0;
    const ConstMatrices wide = expand(
        {weight.data, 1, weight.rows, weight.columns, 0, weight.row_stride, weight.column_stride},
        of_one_matrix, dtype, arena, expansions);
    weight = {wide.data, wide.rows, wide.columns, wide.row_stride};
    scales = std::nullopt;
  };
  if (layer.gate) expand_one(*layer.gate, layer.gate_scales);
  expand_one(layer.weight, layer.scales);
}

}  // namespace tilepipe
