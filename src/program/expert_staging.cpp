#include <algorithm>
#include <utility>

#include "core/view.hpp"
#include "program/staging.hpp"

namespace tilepipe {
namespace {

bool can_stay_quantized(const Chain& chain) {
  const Layer& first = chain.layers()[0];
  if (!first.scales || first.main_loop() != chain.layers()[1].main_loop() || is_empty(first.weight))
    return false;
  // Each run of up's rows that takes one scale must lie in one block of the stored matrix.
  const auto& [scales, first_row, step] = *first.scales;
  const std::int64_t block_rows = traits(scales.recipe).block_rows;
  const int run = traits(first.main_loop()).rows_per_scale * step;
  return run == 0 || block_rows == 1 || block_rows == kWhole ||
         (block_rows % run == 0 && first_row % run < step);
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
  layer.weight = {wide.data, first.rows, wide.columns, step * wide.row_stride};
  if (layer.gate) layer.gate = layer.weight;
  layer.weight.data = moved_by(wide.data, first_up * wide.row_stride * kElementBytes);
  strides.weight = strides.gate = wide.matrix_stride;
  layer.scales = layer.gate_scales = std::nullopt;
}

/// A product over zero inputs is zero, as is one over a single input that is zero.
void widen_empty_layers(StagedExperts& staged, Arena& arena) {
  Experts& experts = staged.experts;
  for (int index = 0; index < 2; ++index) {
    Layer& layer = experts.chain.layers()[index];
    if (!is_empty(layer.weight)) continue;
    if (layer.weight.rows == 0) layer.bias = layer.gate_bias = std::nullopt;
    const std::int64_t rows = std::max<std::int64_t>(1, layer.weight.rows);
    layer.weight = copy_in({nullptr, experts.count * rows, 1}, staged.before, arena);
    layer.weight.rows = rows;
    if (layer.gate) layer.gate = layer.weight;
    experts.strides[index].weight = experts.strides[index].gate = rows * layer.weight.row_stride;
    if (index == 0)
      experts.chain.x = copy_in({nullptr, experts.chain.x.rows, 1}, staged.before, arena);
  }
}

void merge_interleaved(StagedExperts& staged) {
  Experts& experts = staged.experts;
  Layer& layer = experts.chain.layers()[0];
  if (!layer.gate || layer.weight.row_stride != 2 ||
      layer.weight.data != moved_by(layer.gate->data, kElementBytes)) {
    return;
  }
  Layer both{.weight = *layer.gate, .bias = layer.gate_bias, .scales = layer.scales};
  both.weight.rows *= 2;
  both.weight.row_stride = 1;
  if (both.bias) both.bias = {both.bias->data, both.weight.rows, both.bias->stride / 2};
  if (is_read_transposed(both) &&
      is_aligned_stack(experts.count, experts.strides[0].weight, kElementBytes)) {
    staged.interleaved = std::exchange(layer, both);
  }
}

void stage_x(StagedExperts& staged, Arena& arena) {
  ConstMatrix& x = staged.experts.chain.x;
  const bool is_spread = x.row_stride > kMaxGatheredElements / x.rows;
  if (staged.experts.has_fp8_x()) {
    const ConstMatrix& scales = staged.experts.x_scales;
    staged.x_scales = {static_cast<float*>(const_cast<void*>(scales.data)), scales.column_stride,
                       x.rows > 1 ? static_cast<int>(scales.row_stride) : 0};
    if (has_aligned_rows(x, 1) && !is_spread) return;
    x = staged.before.emplace_back(Copy{x, arena.take_matrix(x.rows, x.columns, 1), 1}).target;
    return;
  }
  // The pass that quantises reads whole 16 bytes, which must not reach past the caller's tensor.
  const MainLoop main_loop = staged.experts.chain.layers()[0].main_loop();
  const bool has_row_pass = traits(main_loop).quantizes_activations();
  if (!has_aligned_rows(x) || (has_row_pass ? x.columns % kStoreUnit != 0 : is_spread))
    x = copy_in(x, staged.before, arena);
  if (!has_row_pass) return;
  x = staged.norm.emplace(take_row_pass(arena, x, main_loop)).target;
  staged.x_scales = staged.norm->scales;
}

}  // namespace

bool takes_fp8_x(const Experts& experts, bool takes_quantized) {
  const Chain& chain = experts.chain;
  return takes_quantized && can_stay_quantized(chain) &&
         traits(chain.layers()[0].main_loop()).quantizes_activations() &&
         (chain.x.rows - 1) * experts.x_scales.row_stride <= INT32_MAX;
}

void stage_weights(Experts& experts, std::vector<Copy>& copies, Arena& arena) {
  for (int index = 0; index < 2; ++index) {
    Layer& layer = experts.chain.layers()[index];
    ExpertStrides& strides = experts.strides[index];
    const std::int64_t bytes = storage_bytes(layer.scales);
    const auto stage = [&](ConstMatrix& weight, std::int64_t& stride) {
      stride = stage_weight(weight, bytes, copies, arena, experts.count, stride);
    };
    if (is_read_transposed(layer) && is_aligned_stack(experts.count, strides.weight, bytes))
      continue;
    stage(layer.weight, strides.weight);
    if (layer.gate) stage(*layer.gate, strides.gate);
  }
}

StagedExperts stage_operands(const Experts& experts, bool takes_quantized, Arena& arena) {
  StagedExperts staged{experts};
  if (!takes_quantized || !can_stay_quantized(experts.chain)) {
    for (int index = 0; index < 2; ++index) expand_layer(staged, index, arena);
  }
  widen_empty_layers(staged, arena);
  staged.after = stage_output(staged.experts.chain.out, arena);
  stage_x(staged, arena);
  merge_interleaved(staged);
  stage_weights(staged.experts, staged.before, arena);
  return staged;
}

}  // namespace tilepipe
