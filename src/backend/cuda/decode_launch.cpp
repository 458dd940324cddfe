#include "backend/cuda/decode_launch.hpp"

#include "backend/cuda/group_scales.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/tensor_map.hpp"
#include "core/quantized_weight.hpp"
#include "core/view.hpp"

namespace tilepipe::gpu {
namespace {

namespace decode = kernels::decode;

template <bool kHasFourBits, bool kHasSums>
const void* load_kernel(int ordinal, DType dtype, int tokens, bool has_experts = false) {
  const auto find = has_experts
                        ? decode::find_kernel<DType::kBFloat16, true, kHasFourBits, kHasSums>
                    : dtype == DType::kBFloat16
                        ? decode::find_kernel<DType::kBFloat16, false, kHasFourBits, kHasSums>
                        : decode::find_kernel<DType::kFloat16, false, kHasFourBits, kHasSums>;
  const void* kernel = find(tokens);
  load_with_shared_bytes(kernel, ordinal, decode::kSharedBytes);
  return kernel;
}

decode::RowOperands describe_rows(const std::optional<ConstVector>& bias,
                                  const std::optional<WeightScales>& weight) {
  decode::RowOperands rows{};
  if (bias) {
    rows.bias = static_cast<const std::uint16_t*>(bias->data);
    rows.bias_stride = bias->stride;
  }
  if (!weight) return rows;
  const ConstScales& scales = weight->scales;
  const FormatTraits format = traits(scales.recipe);
  rows.scales = static_cast<const std::uint8_t*>(scales.data);
  rows.scale_row_bytes = scales.row_stride * format.scale_bytes();
  rows.scale_block_bytes =
      kQuantizedBlockK / format.block_columns * scales.column_stride * format.scale_bytes();
  rows.scale_row_shift = static_cast<std::uint8_t>(format.row_shift());
  rows.scale_type = format.scale_type;
  rows.format = scales.format;
  return rows;
}

/// The maps of one stage. With experts in the launch, all have a dimension for them.
struct StageMapper {
  const DecodeLaunch& request;
  const DecodeStage& stage;
  const DecodeStageSchedule& tiling;

  [[nodiscard]] CUtensorMap input() const {
    const ConstMatrix& rows = stage.stream.input;
    const int tokens = request.schedule.tokens;
    if (!request.experts) return make_tensor_map(rows, tokens, decode::kBoxColumns);
    const int slots = stage.stacking == Stacking::kInputs
                          ? most_active_experts(shape_of(request.experts->operands))
                          : 1;
    return make_stacked_map(rows, slots, tokens * rows.row_stride, tokens, decode::kBoxColumns,
                            kElementBytes);
  }

  [[nodiscard]] CUtensorMap weight(const ConstMatrix& first,
                                   std::int64_t ExpertStrides::*stride) const {
    const std::int64_t bytes = traits(stage.layer.main_loop()).storage_bytes();
    const auto columns = static_cast<int>(kBlockRowBytes / bytes);
    if (!request.experts)
      return make_tensor_map(first, tiling.panel_rows, columns, bytes, Fetch::kTwoBoxes);
    const Experts& experts = request.experts->operands;
    return make_stacked_map(first, stage.stacking == Stacking::kNone ? 1 : experts.count,
                            experts.strides[stage.stacking == Stacking::kInputs].*stride,
                            tiling.panel_rows, columns, bytes, Fetch::kTwoBoxes);
  }

  void gate(CUtensorMap& map, decode::GateOperands& operands) const {
    const Layer& layer = stage.layer;
    map = weight(*layer.gate, &ExpertStrides::gate);
    operands = {describe_rows(layer.gate_bias, layer.gate_scales), {layer.clamp}};
  }
};

decode::StackOperands describe_stack(const Experts& experts, int index) {
  const Layer& layer = experts.chain.layers()[index];
  const auto [scales, up_row, row_step] = layer.scales.value_or(WeightScales{});
  constexpr std::int64_t kMostPrefetched = 32 * 1024;
  std::int64_t bytes = 0;
  if (layer.main_loop() == MainLoop::kFp8) {
    // Up's rows come last, so this covers the gate's.
    bytes =
        extent_of(scale_view(layer.weight, *layer.scales), sizeof(float)).columns * kElementBytes;
  }
  return {.bias_stride = experts.strides[index].bias,
          .scale_bytes = scales.matrix_stride * bytes_per_scale(scales.recipe),
          .gate_row = layer.gate_scales.value_or(WeightScales{}).first_row,
          .up_row = up_row,
          .row_step = row_step,
          .scales = static_cast<const std::uint8_t*>(scales.data),
          .prefetched_bytes = static_cast<int>(bytes <= kMostPrefetched ? bytes : 0)};
}

}  // namespace

const void* load_decode_kernel(const DecodeLaunch& request) {
  const auto load = request.has_four_bits()
                        ? (request.peers ? load_kernel<true, true> : load_kernel<true, false>)
                        : (request.peers ? load_kernel<false, true> : load_kernel<false, false>);
  return load(request.execution.device.gpu, request.dtype, request.schedule.tokens,
              request.experts != nullptr);
}

void describe_operands(const DecodeLaunch& request, decode::Parameters& parameters) {
  parameters.schedule = request.schedule;
  parameters.probe = request.probe.value_or(Probe{});
  if (request.peers) parameters.peers = *request.peers;
  std::uint8_t gemms = 0;
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    const DecodeStage& stage = request.stages[index];
    const Layer& layer = stage.layer;
    parameters.stages[index] = {.stream = kernels::describe_stream(stage.stream),
                                .rows = describe_rows(layer.bias, layer.scales),
                                .squares = stage.own_norm.squares,
                                .input_squares = stage.input_norm.squares,
                                .input_tiles = stage.input_norm.tiles,
                                .input_eps = stage.input_norm.eps,
                                .activation = layer.activation,
                                .maps = gemms,
                                .peer_sum = static_cast<std::int8_t>(stage.peer_sum),
                                .chooses = stage.chooses,
                                .gives_logits = stage.gives_logits,
                                .has_shared_gate = stage.has_shared_gate};
    if (!stage.is_gemm()) continue;
    const StageMapper maps{request, stage, request.schedule.stages[index]};
    parameters.maps[gemms++] = {maps.input(), maps.weight(layer.weight, &ExpertStrides::weight)};
    if (layer.gate && stage.stacking == Stacking::kNone)
      maps.gate(parameters.gate_map, parameters.gate);
  }
}

void describe_operands(const DecodeLaunch& request, decode::ExpertParameters& parameters) {
  describe_operands(request, static_cast<decode::Parameters&>(parameters));
  const auto& [experts, choice, shared_gate] = *request.experts;
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    const DecodeStage& stage = request.stages[index];
    if (!stage.layer.gate || stage.stacking == Stacking::kNone) continue;
    StageMapper{request, stage, request.schedule.stages[index]}.gate(parameters.expert_gate_map,
                                                                     parameters.expert_gate);
  }
  parameters.up = describe_stack(experts, 0);
  parameters.down = describe_stack(experts, 1);
  parameters.choices = experts.choices;
  parameters.experts = experts.count;
  parameters.choice = choice;
  parameters.shared_gate = shared_gate;
}

decode::FourBitOperands describe_four_bits(const DecodeLaunch& request) {
  decode::FourBitOperands operands{};
  int gemms = 0;
  for (const DecodeStage& stage : request.stages) {
    if (!stage.is_gemm()) continue;
    operands.weights[gemms++] = describe_groups(stage.layer.scales, stage.layer.inputs());
    if (!stage.layer.gate) continue;
    (stage.stacking == Stacking::kNone ? operands.gate : operands.expert_gate) =
        describe_groups(stage.layer.gate_scales, stage.layer.inputs());
  }
  return operands;
}

Residency query_decode_residency(int ordinal) {
  const CurrentDevice current(ordinal);
  const RelaxedCapture relaxed;
  // All variants have one block on an SM.
  const void* kernel = load_kernel<false, false>(ordinal, DType::kBFloat16, 1);
  Residency clusters{};
  for (unsigned shift = 0; shift < clusters.size(); ++shift) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1U << shift, 1, 1};
    const cudaLaunchConfig_t config{
        dim3(1U << shift), dim3(decode::kThreads), decode::kSharedBytes, nullptr, &cluster, 1};
    require(cudaOccupancyMaxActiveClusters(&clusters[shift], kernel, &config),
            "asking how many clusters fit");
  }
  return clusters;
}

}  // namespace tilepipe::gpu
