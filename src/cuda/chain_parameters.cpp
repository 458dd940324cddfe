#include "cuda/chain_parameters.hpp"

#include "cuda/tensor_map.hpp"

namespace tilepipe::gpu {
namespace {

using kernels::kChunkColumns;

kernels::Bias describe_bias(const std::optional<ConstVector>& bias) {
  if (!bias) return {nullptr, 0};
  return {static_cast<const std::uint16_t*>(bias->data), bias->stride};
}

int weight_boxes(const StagePlan& plan, const LayerShape& shape, int cluster_size) {
  if (shape.transposed) return plan.tile_width / kBlockK;
  const bool is_shared = cluster_size == 2 && plan.pairing == Pairing::kSharedWeights;
  return shape.gated || is_shared ? 2 : 1;
}

}  // namespace

void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::TensorMaps<kMaxLayers>& maps) {
  const BoundChain& bound = request.bound;
  const Schedule& schedule = request.schedule;
  const int token_rows = token_box_rows(schedule.tokens);
  parameters.schedule = schedule;
  parameters.partials = bound.partials;
  parameters.token_rows = token_rows;
  parameters.probe = request.probe.value_or(Probe{});
  if (const auto& residual = bound.chain.residual; residual && request.ends_chain()) {
    parameters.has_residual = true;
    maps.residual = make_tensor_map(*residual, token_rows, kChunkColumns);
  }

  for (int index = 0; index < schedule.stage_count; ++index) {
    const int layer_index = schedule.first_layer + index;
    const Layer& layer = bound.chain.layers()[layer_index];
    const LayerShape& shape = bound.shape.layers()[layer_index];
    const StageSchedule& stage = schedule.stages[index];
    const int boxes = weight_boxes(stage.plan, shape, schedule.cluster_size);
    const int box_rows = stage.plan.tile_width / boxes;
    parameters.stages[index] = {describe_bias(layer.bias),
                                block_bytes(stage.plan, schedule.tokens),
                                boxes,
                                box_rows,
                                layer.activation,
                                shape.gated,
                                shape.transposed};

    const auto weight_map = [&](const ConstMatrix& weight) {
      return make_tensor_map(shape.transposed ? weight.transposed() : weight, box_rows, kBlockK);
    };
    kernels::StageMaps& stage_maps = maps.stages[index];
    stage_maps.input =
        make_tensor_map(bound.input(layer_index), smaller(token_rows, kWarpgroupRows), kBlockK);
    stage_maps.weight = weight_map(layer.weight);
    if (layer.gate) {
      maps.gate = weight_map(*layer.gate);
      parameters.gate_bias = describe_bias(layer.gate_bias);
    }
    const Matrix& output = bound.outputs[layer_index];
    if (stage.tile_columns >= kChunkColumns) {
      stage_maps.output = make_tensor_map(output, token_rows, kChunkColumns);
    }
    if (const int tail = stage.tile_columns % kChunkColumns; tail != 0) {
      stage_maps.output_tail = make_tensor_map(output, token_rows, tail);
    }
  }
}

}  // namespace tilepipe::gpu
