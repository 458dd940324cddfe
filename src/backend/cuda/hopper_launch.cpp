#include "backend/cuda/hopper_launch.hpp"

#include <array>
#include <functional>
#include <variant>

#include "backend/cuda/common_parameters.hpp"
#include "backend/cuda/group_scales.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/tensor_map.hpp"
#include "backend/gpus.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {
namespace {

namespace hopper = kernels::hopper;
using hopper::kChunkColumns;
using hopper::WeightLayout;
using kernels::OperationKind;

int block_bytes_of(const Schedule& schedule, const StageSchedule& stage) {
  return schedule.token_box_rows * schedule.token_row_bytes +
         stage.plan.tile_width * traits(schedule.main_loop).weight_row_bytes();
}

/// For boxes of one swizzled row of a layer's input.
CUtensorMap make_input_map(const ConstMatrix& input, int box_rows, MainLoop main_loop) {
  const std::int64_t bytes = traits(main_loop).activation_bytes();
  return make_tensor_map(input, box_rows, static_cast<int>(kBlockRowBytes / bytes), bytes);
}

/// For a group: the tallest box with which its last tile hardly hangs over its end.
int input_box_rows(std::int64_t tokens) {
  constexpr int kLowestBox = 32;
  if (tokens <= kTileRows) return static_cast<int>(tokens);
  int rows = kTileRows;
  while (round_up(tokens, rows) - tokens >= kLowestBox) rows /= 2;
  return rows;
}

/// The part of a tile that one warpgroup stores at a time.
struct ChunkShape {
  ChunkShape(const Schedule& schedule, const StageSchedule& stage)
      : element_bytes(stage.quantizes_output ? 1 : kElementBytes),
        columns(schedule.is_swapped ? stage.tile_columns.value / 2
                                    : kBlockRowBytes / element_bytes),
        rows(schedule.is_swapped ? kWarpgroupRows * kChunkColumns / columns
                                 : smaller(schedule.token_box_rows, kWarpgroupRows)) {}

  [[nodiscard]] CUtensorMap map_of(const ConstMatrix& matrix) const {
    return make_tensor_map(matrix, rows, columns, element_bytes);
  }

  int element_bytes;
  int columns;
  int rows;
};

/// Describes one stage of a launch.
template <int kStages>
struct StageDescriber {
  const LaunchRequest& request;
  int index;
  hopper::Parameters& parameters;
  hopper::TensorMaps<kStages>& all_maps;
  const BoundChain& bound = request.bound;
  const Experts* experts = request.experts != nullptr ? &request.experts->operands : nullptr;
  const Schedule& schedule = request.schedule;
  const StageSchedule& stage = schedule.stages[index];
  int layer_index = schedule.first_layer + index;
  const Layer& layer = bound.chain.layers()[layer_index];
  hopper::StageOperands& operands = parameters.stages[index];
  hopper::StageMaps& maps = all_maps.stages[index];

  void describe() {
    operands.bias = describe_bias(layer.bias);
    operands.block_bytes = block_bytes_of(schedule, stage);
    operands.activation = layer.activation;
    operands.gated = layer.gate.has_value();
    if (layer.gate) parameters.gate_bias = describe_bias(layer.gate_bias);
    describe_input();
    describe_weights();
    describe_output();
  }

  [[nodiscard]] ExpertStrides strides() const {
    return experts != nullptr ? experts->strides[layer_index] : ExpertStrides{};
  }

  [[nodiscard]] hopper::Bias describe_bias(const std::optional<ConstVector>& bias) const {
    if (!bias) return {nullptr, 0, 0};
    return {static_cast<const std::uint16_t*>(bias->data), bias->stride, strides().bias};
  }

  /// An expert's first layer gathers its input instead.
  void describe_input() {
    const auto map_of = [&](int rows) {
      return make_input_map(bound.input(layer_index), rows, schedule.main_loop);
    };
    const int whole_rows = schedule.token_box_rows;
    if (experts != nullptr) {
      if (layer_index > 0) maps.input = map_of(whole_rows);
      return;
    }
    if (schedule.tokens >= whole_rows) maps.input = map_of(whole_rows);
    if (const int rows = schedule.tokens % whole_rows; rows > 0) maps.input_tail = map_of(rows);
  }

  void describe_weights() {
    const int rows = stage.tile_columns.value;
    if (layer.gate && schedule.is_swapped && !traits(schedule.main_loop).is_quantized()) {
      const bool is_up_first = std::less<>()(layer.weight.data, layer.gate->data);
      operands.weight_layout = WeightLayout::kInterleaved;
      parameters.is_up_first = is_up_first;
      maps.weight = is_up_first ? make_interleaved_map(layer.weight, *layer.gate, rows)
                                : make_interleaved_map(*layer.gate, layer.weight, rows);
      return;
    }
    const bool transposed = bound.shape.layers()[layer_index].transposed;
    const auto map_of = [&](const ConstMatrix& weight, std::int64_t expert_stride) {
      const ConstMatrix stored = transposed ? weight.transposed() : weight;
      const int box_rows = transposed ? kBlockK : rows;
      const MainLoopTraits loop = traits(schedule.main_loop);
      const int bytes = loop.storage_bytes();
      const int columns = loop.weight_row_bytes() / bytes;
      const Fetch fetch =
          loop.weight_row_bytes() < kBlockRowBytes ? Fetch::kHalfBoxes : Fetch::kOneBox;
      return experts != nullptr ? make_stacked_map(stored, experts->count, expert_stride, box_rows,
                                                   columns, bytes, fetch)
                                : make_tensor_map(stored, box_rows, columns, bytes, fetch);
    };
    operands.weight_layout = layer.gate ? WeightLayout::kGateThenUp : WeightLayout::kPlain;
    if (transposed) operands.weight_layout = WeightLayout::kTransposed;
    maps.weight = map_of(layer.weight, strides().weight);
    if (layer.gate) all_maps.gate = map_of(*layer.gate, strides().gate);
  }

  void describe_output() {
    const bool swapped = schedule.is_swapped;
    const ChunkShape chunk(schedule, stage);
    const int extent = swapped ? schedule.tile_tokens : stage.tile_columns.value;
    const int step = swapped ? chunk.rows : chunk.columns;
    const int row_bytes = chunk.columns * chunk.element_bytes;
    operands.chunks = {
        ceil_div(extent, step), extent / step, step, swapped ? chunk.columns : kWarpgroupRows,
        chunk.rows * row_bytes, row_bytes};

    if (layer_index + 1 == bound.chain.layer_count) {
      parameters.addend_count = bound.addend_count();
      if (const auto& residual = bound.chain.residual) all_maps.residual = chunk.map_of(*residual);
    }
    if (!bound.outlets(layer_index).empty()) return;
    const Matrix& output = bound.outputs[layer_index];
    if (extent >= step) maps.output = chunk.map_of(output);
    ChunkShape tail = chunk;
    if (experts != nullptr) {
      tail.rows = kExpertRowStep;
    } else {
      (swapped ? tail.rows : tail.columns) = extent % step;
    }
    if (tail.rows != 0 && tail.columns != 0) maps.output_tail = tail.map_of(output);
  }
};

template <int kStages>
void describe_operands(const LaunchRequest& request, hopper::Parameters& parameters,
                       hopper::TensorMaps<kStages>& maps) {
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    StageDescriber<kStages>{request, index, parameters, maps}.describe();
  }
}

void describe_links(const LaunchRequest& request, hopper::LinkParameters& target) {
  const Links& links = *request.bound.links;
  const Schedule& schedule = request.schedule;
  target.header = links.header;
  target.device = links.device;
  std::uint8_t count = 0;
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    const ChunkShape chunk(schedule, schedule.stages[index]);
    const std::uint8_t first = count;
    bool has_flags = false;
    for (const Outlet& outlet : links.stages[index].outlets) {
      has_flags |= outlet.flags.first != nullptr;
      target.outlet_maps[count] = chunk.map_of(outlet.values);
      target.outlets[count++] = {outlet.flags, outlet.first_column / kLinkColumns,
                                 static_cast<int>(ceil_div(outlet.values.columns, kLinkColumns)),
                                 outlet.scales};
    }
    const Inlet& inlet = links.stages[index].input;
    target.stages[index] = {
        inlet.flags,
        static_cast<int>(ceil_div(inlet.values.columns, kLinkColumns)),
        links.stages[index].crosses_link
            ? link_turn_ns(schedule, index, allowed_sms(request.execution), links.link_gb_per_s)
            : 0,
        request.bound.inlet(index) != nullptr,
        has_flags,
        first,
        count};
  }
  const ChunkShape chunk(schedule, schedule.stages[schedule.stage_count - 1]);
  for (std::size_t index = 0; index < links.addends.size(); ++index) {
    target.addend_maps[index] = chunk.map_of(links.addends[index].values);
    target.addend_flags[index] = links.addends[index].flags;
  }
}

hopper::ScaleSource source_of(const WeightScales& weight) {
  const ConstScales& scales = weight.scales;
  const FormatTraits format = traits(scales.recipe);
  return {scales.data,
          scales.matrix_stride,
          format.block_rows == kWhole ? 0 : scales.row_stride,
          format.block_columns == kWhole ? 0 : scales.column_stride,
          weight.first_row,
          static_cast<std::int16_t>(weight.row_step),
          format.is_per_row()};
}

void describe_scales(const LaunchRequest& request, hopper::ScaleOperands<kMaxLayers>& scales) {
  const BoundChain& bound = request.bound;
  scales.dtype = bound.chain.dtype;
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    const int number = request.schedule.first_layer + index;
    const Layer& layer = bound.chain.layers()[number];
    if (layer.gate_scales) scales.gate = source_of(*layer.gate_scales);
    const WeightScales weight = layer.scales.value_or(WeightScales{});
    scales.stages[index] = {source_of(weight), bound.input_scales(number),
                            bound.output_scales[number], weight.scales.format};
  }
}

void describe_scales(const LaunchRequest& request, hopper::WidenedOperands<kMaxLayers>& scales) {
  scales.dtype = request.bound.chain.dtype;
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    const Layer& layer = request.bound.chain.layers()[request.schedule.first_layer + index];
    if (layer.gate_scales) scales.gate = describe_groups(layer.gate_scales, layer.inputs());
    scales.stages[index] = describe_groups(layer.scales, layer.inputs());
  }
}

void describe_operands(const LaunchRequest& request, hopper::Parameters& parameters,
                       hopper::LinkedOperands& operands) {
  describe_operands(request, parameters, operands.maps);
  if (request.bound.links != nullptr) describe_links(request, operands.links);
}

void describe_operands(const LaunchRequest& request, hopper::Parameters& parameters,
                       hopper::ExpertOperands& operands) {
  describe_operands(request, parameters, operands.maps);
  operands.few_inputs =
      make_input_map(request.bound.outputs[0], hopper::kFewRows, request.schedule.main_loop);
  operands.experts = describe_experts(request);
  if (request.schedule.first_layer == 0) operands.x = request.experts->operands.chain.x;
}

void describe_operands(const LaunchRequest& request, hopper::Parameters& parameters,
                       hopper::GroupOperands& operands) {
  const Schedule& schedule = request.schedule;
  const int width = schedule.stages[0].plan.tile_width;
  const int box_rows = smaller(schedule.token_box_rows, kWarpgroupRows);
  parameters.stages[0].block_bytes = block_bytes_of(schedule, schedule.stages[0]);
  parameters.stages[0].chunks = {width / kChunkColumns, width / kChunkColumns,     kChunkColumns,
                                 kWarpgroupRows,        box_rows * kBlockRowBytes, kBlockRowBytes};
  operands.schedule = request.groups->schedule;
  for (int index = 0; index < operands.schedule.count; ++index) {
    const Chain& group = request.groups->chains[index];
    const ConstMatrix& weight = group.layers().front().weight;
    const int input_rows = input_box_rows(group.x.rows);
    operands.input_box_rows[index] = static_cast<std::uint8_t>(input_rows);
    operands.maps[index] = {make_tensor_map(group.x, input_rows, kBlockK),
                            operands.schedule.problems[index].transposed
                                ? make_tensor_map(weight.transposed(), kBlockK, kBlockK)
                                : make_tensor_map(weight, width, kBlockK),
                            make_tensor_map(group.out, box_rows, kChunkColumns)};
  }
}

const void* load_kernel(const LaunchRequest& request, OperationKind operation) {
  const void* kernel = hopper::find_kernel({request.schedule.main_loop, request.bound.chain.dtype,
                                            operation, request.probe.has_value()});
  if (kernel == nullptr) throw DeviceError("tilepipe: no Hopper kernel was built for this launch");
  load_with_shared_bytes(kernel, request.execution.device.gpu, hopper::kSharedBytes);
  return kernel;
}

}  // namespace

void prepare_hopper_launch(const LaunchRequest& request, HopperLauncher launch) {
  // Only the operands in use are made, since clearing the largest would empty the host's cache.
  const auto prepare = [&]<typename Operands>(OperationKind operation) {
    hopper::Parameters parameters{};
    Operands operands{};
    const void* kernel = load_kernel(request, operation);
    describe_operands(request, parameters, operands);
    describe_launch(request, parameters);
    const auto launch_with = [&](auto scales) {
      if constexpr (!std::is_empty_v<decltype(scales)>) describe_scales(request, scales);
      std::array<void*, 3> arguments{&parameters, &operands, &scales};
      launch(request, kernel, parameters, arguments.data());
    };
    const MainLoopTraits loop = traits(request.schedule.main_loop);
    loop.widens_weights() ? launch_with(hopper::WidenedOperands<kMaxLayers>{})
    : loop.is_quantized() ? launch_with(hopper::ScaleOperands<kMaxLayers>{})
                          : launch_with(std::monostate{});
  };
  if (request.groups != nullptr) {
    prepare.operator()<hopper::GroupOperands>(OperationKind::kGroups);
  } else if (request.experts != nullptr) {
    prepare.operator()<hopper::ExpertOperands>(OperationKind::kExperts);
  } else if (request.bound.links != nullptr || request.probe ||
             request.bound.chain.layer_storage[0].clamp != GateClamp{} ||
             request.schedule.stage_count > hopper::kShortChain) {
    prepare.operator()<hopper::LinkedOperands>(OperationKind::kLinkedChain);
  } else {
    prepare.operator()<hopper::ChainOperands>(OperationKind::kChain);
  }
}

}  // namespace tilepipe::gpu
