#include <algorithm>
#include <utility>

#include "core/experts.hpp"
#include "core/view.hpp"

namespace tilepipe {
namespace {

/// The kernel takes one scale for each of these runs of a weight's rows.
constexpr int kRowsOfOneScale = 64;

bool can_stay_quantized(const Chain& chain) {
  const Layer& first = chain.layers()[0];
  if (!first.scales || first.precision() != chain.layers()[1].precision() || is_empty(first.weight))
    return false;
  const WeightScales& up = *first.scales;
  return up.scales.recipe != Recipe::kFp8Block || up.row_step == 2 ||
         up.first_row % kRowsOfOneScale == 0;
}

/// A gate and up are expanded together, as the one matrix that their scales describe.
void expand_layer(StagedExperts& staged, int index, Arena& arena) {
  Experts& experts = staged.experts;
  Layer& layer = experts.chain.layers()[index];
  if (!layer.scales) return;
  ExpertStrides& strides = experts.strides[index];
  const auto [scales, first_up, step] = *layer.scales;
  const ConstMatrix first = layer.gate.value_or(layer.weight);
  const ConstMatrices wide =
      expand({first.data, experts.count, first.rows * (layer.gate ? 2 : 1), first.columns,
              strides.weight, first.row_stride / step, first.column_stride},
             scales, experts.chain.dtype, arena, staged.expansions);
  layer.weight = {wide.data, first.rows, first.columns, step * wide.row_stride};
  if (layer.gate) layer.gate = layer.weight;
  layer.weight.data = moved_by(wide.data, first_up * wide.row_stride * kElementBytes);
  strides.weight = strides.gate = wide.matrix_stride;
  layer.scales = layer.gate_scales = std::nullopt;
}

/// Copies `count` matrices, which lie `stride` apart, to consecutive rows of `all`.
void copy_stack(ConstMatrix source, int count, std::int64_t stride, const Matrix& all,
                std::int64_t element_bytes, std::vector<Copy>& copies) {
  if (stride == source.rows * source.row_stride) source.rows *= std::exchange(count, 1);
  Matrix target{all.data, source.rows, source.columns, all.row_stride};
  for (int matrix = 0; matrix < count; ++matrix) {
    copies.push_back({source, target, element_bytes});
    source.data = moved_by(source.data, stride * element_bytes);
    target.data =
        static_cast<std::byte*>(target.data) + source.rows * all.row_stride * element_bytes;
  }
}

void stage_scales(Layer& layer, int count, std::vector<Copy>& copies, Arena& arena) {
  if (!layer.scales || has_readable_rows(layer.scales->scales, count)) return;
  ConstScales& scales = layer.scales->scales;
  const ConstMatrix source = scale_view(layer.weight, *layer.scales);  // The gate's too.
  const Matrix all = take_scale_rows(arena, count * source.rows, source.columns);
  copy_stack(source, count, scales.matrix_stride, all, 1, copies);
  scales = {
      scales.recipe, scales.format, all.data, all.row_stride, 1, source.rows * all.row_stride};
  if (layer.gate_scales) layer.gate_scales->scales = scales;
}

/// A product over zero inputs is zero, as is one over a single input that is zero.
void widen_empty_layers(StagedExperts& staged, Arena& arena) {
  Experts& experts = staged.experts;
  const auto zeros = [&](std::int64_t rows, std::int64_t columns) {
    const Matrix target = arena.take_matrix(rows, columns);
    staged.before.push_back({{nullptr, rows, columns}, target});
    return target;
  };
  for (int index = 0; index < 2; ++index) {
    Layer& layer = experts.chain.layers()[index];
    if (!is_empty(layer.weight)) continue;
    if (layer.weight.rows == 0) layer.bias = layer.gate_bias = std::nullopt;
    const std::int64_t rows = std::max<std::int64_t>(1, layer.weight.rows);
    layer.weight = zeros(experts.count * rows, 1);
    layer.weight.rows = rows;
    if (layer.gate) layer.gate = layer.weight;
    experts.strides[index].weight = experts.strides[index].gate = rows * layer.weight.row_stride;
    if (index == 0) experts.chain.x = zeros(experts.chain.x.rows, 1);
  }
}

}  // namespace

StagedExperts stage_operands(const Experts& experts, bool takes_quantized, Arena& arena) {
  StagedExperts staged{experts};
  if (!takes_quantized || !can_stay_quantized(experts.chain)) {
    for (int index = 0; index < 2; ++index) expand_layer(staged, index, arena);
  }
  widen_empty_layers(staged, arena);
  Chain& chain = staged.experts.chain;
  if (!has_aligned_rows(chain.out) || chain.out.columns % kStoreUnit != 0) {
    chain.out = arena.take_matrix(chain.out.rows, chain.out.columns);
    staged.after = Copy{chain.out, experts.chain.out};
  }

  // The pass that quantises reads whole 16 bytes, which must not reach past the caller's tensor.
  const Precision precision = chain.layers()[0].precision();
  const bool is_unfit = precision == Precision::kFp8
                            ? chain.x.columns % kStoreUnit != 0
                            : chain.x.row_stride > kMaxGatheredElements / chain.x.rows;
  if (!has_aligned_rows(chain.x) || is_unfit) {
    const Matrix target = arena.take_matrix(chain.x.rows, chain.x.columns);
    staged.before.push_back({chain.x, target});
    chain.x = target;
  }
  if (precision == Precision::kFp8)
    chain.x = staged.norm.emplace(take_row_pass(arena, chain.x, precision)).target;

  const std::int64_t bytes = bytes_per_weight(precision);
  const auto is_readable = [&](std::int64_t stride) {
    return experts.count == 1 || has_aligned_rows({nullptr, experts.count, 1, stride}, bytes);
  };
  const auto copy_in = [&](ConstMatrix& weight, std::int64_t& stride) {
    if (has_aligned_rows(weight, bytes) && is_readable(stride)) return;
    const Matrix all = arena.take_matrix(experts.count * weight.rows, weight.columns, bytes);
    copy_stack(weight, experts.count, stride, all, bytes, staged.before);
    weight = {all.data, weight.rows, weight.columns, all.row_stride};
    stride = weight.rows * all.row_stride;
  };
  for (int index = 0; index < 2; ++index) {
    Layer& layer = chain.layers()[index];
    ExpertStrides& strides = staged.experts.strides[index];
    stage_scales(layer, experts.count, staged.before, arena);
    if (is_read_transposed(layer) && is_readable(strides.weight)) continue;
    copy_in(layer.weight, strides.weight);
    if (layer.gate) copy_in(*layer.gate, strides.gate);
  }
  return staged;
}

}  // namespace tilepipe
