#include "cuda/chain_parameters.hpp"

#include <functional>

#include "core/scales.hpp"
#include "cuda/tensor_map.hpp"

namespace tilepipe::gpu {
namespace {

using kernels::kChunkColumns;
using kernels::WeightForm;

/// Describes what every form of launch has in common.
void describe_launch(const LaunchRequest& request, kernels::ChainParameters& parameters) {
  parameters.schedule = request.schedule;
  parameters.norm = request.norm;
  parameters.partials = request.bound.partials;
  parameters.probe = request.probe.value_or(Probe{});
}

int block_bytes_of(const Schedule& schedule, const StageSchedule& stage) {
  return schedule.token_box_rows * schedule.token_row_bytes +
         stage.plan.tile_width * kBlockRowBytes;
}

/// For boxes of one swizzled row of a layer's input.
CUtensorMap make_input_map(const ConstMatrix& input, int box_rows, Precision precision) {
  const std::int64_t bytes = precision == Precision::kFp8 ? 1 : kElementBytes;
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
class StageDescriber {
 public:
  StageDescriber(const LaunchRequest& request, int index, kernels::ChainParameters& parameters,
                 kernels::TensorMaps<kStages>& maps)
      : bound_(request.bound),
        experts_(request.experts != nullptr ? &request.experts->operands : nullptr),
        schedule_(request.schedule),
        stage_(schedule_.stages[index]),
        layer_index_(schedule_.first_layer + index),
        layer_(bound_.chain.layers()[layer_index_]),
        parameters_(parameters),
        operands_(parameters.stages[index]),
        all_maps_(maps),
        maps_(maps.stages[index]) {}

  void describe() {
    operands_.bias = describe_bias(layer_.bias);
    operands_.block_bytes = block_bytes_of(schedule_, stage_);
    operands_.activation = layer_.activation;
    operands_.gated = layer_.gate.has_value();
    if (layer_.gate) parameters_.gate_bias = describe_bias(layer_.gate_bias);
    describe_input();
    describe_weights();
    describe_output();
  }

 private:
  [[nodiscard]] ExpertStrides strides() const {
    return experts_ != nullptr ? experts_->strides[layer_index_] : ExpertStrides{};
  }

  [[nodiscard]] kernels::Bias describe_bias(const std::optional<ConstVector>& bias) const {
    if (!bias) return {nullptr, 0, 0};
    return {static_cast<const std::uint16_t*>(bias->data), bias->stride, strides().bias};
  }

  /// An expert's first layer gathers its input instead.
  void describe_input() {
    const auto map_of = [&](int rows) {
      return make_input_map(bound_.input(layer_index_), rows, schedule_.precision);
    };
    const int whole_rows = schedule_.token_box_rows;
    if (experts_ != nullptr) {
      if (layer_index_ > 0) maps_.input = map_of(whole_rows);
      return;
    }
    if (schedule_.tokens >= whole_rows) maps_.input = map_of(whole_rows);
    if (const int rows = schedule_.tokens % whole_rows; rows > 0) maps_.input_tail = map_of(rows);
  }

  void describe_weights() {
    const int rows = stage_.tile_columns.value;
    if (layer_.gate && schedule_.is_swapped && schedule_.precision == Precision::k16Bit) {
      const bool is_up_first = std::less<>()(layer_.weight.data, layer_.gate->data);
      operands_.weight_form = WeightForm::kInterleaved;
      parameters_.is_up_first = is_up_first;
      maps_.weight = is_up_first ? make_interleaved_map(layer_.weight, *layer_.gate, rows)
                                 : make_interleaved_map(*layer_.gate, layer_.weight, rows);
      return;
    }
    const bool transposed = bound_.shape.layers()[layer_index_].transposed;
    const auto map_of = [&](const ConstMatrix& weight, std::int64_t expert_stride) {
      const ConstMatrix stored = transposed ? weight.transposed() : weight;
      const int box_rows = transposed ? kBlockK : rows;
      const std::int64_t bytes = bytes_per_weight(schedule_.precision);
      return experts_ != nullptr
                 ? make_stacked_map(stored, experts_->count, expert_stride, box_rows, bytes)
                 : make_tensor_map(stored, box_rows, schedule_.block_k, bytes);
    };
    operands_.weight_form = layer_.gate ? WeightForm::kGateThenUp : WeightForm::kPlain;
    if (transposed) operands_.weight_form = WeightForm::kTransposed;
    maps_.weight = map_of(layer_.weight, strides().weight);
    if (layer_.gate) all_maps_.gate = map_of(*layer_.gate, strides().gate);
  }

  void describe_output() {
    const bool swapped = schedule_.is_swapped;
    const ChunkShape chunk(schedule_, stage_);
    const int extent = swapped ? schedule_.tile_tokens : stage_.tile_columns.value;
    const int step = swapped ? chunk.rows : chunk.columns;
    const int row_bytes = chunk.columns * chunk.element_bytes;
    operands_.chunks = {
        ceil_div(extent, step), extent / step, step, swapped ? chunk.columns : kWarpgroupRows,
        chunk.rows * row_bytes, row_bytes};

    if (layer_index_ + 1 == bound_.chain.layer_count) {
      parameters_.addend_count = bound_.addend_count();
      if (const auto& residual = bound_.chain.residual)
        all_maps_.residual = chunk.map_of(*residual);
    }
    if (!bound_.outlets(layer_index_).empty()) return;
    const Matrix& output = bound_.outputs[layer_index_];
    if (extent >= step) maps_.output = chunk.map_of(output);
    ChunkShape tail = chunk;
    if (experts_ != nullptr) {
      tail.rows = kExpertRowStep;
    } else {
      (swapped ? tail.rows : tail.columns) = extent % step;
    }
    if (tail.rows != 0 && tail.columns != 0) maps_.output_tail = tail.map_of(output);
  }

  const BoundChain& bound_;
  const Experts* experts_;
  const Schedule& schedule_;
  const StageSchedule& stage_;
  int layer_index_;
  const Layer& layer_;
  kernels::ChainParameters& parameters_;
  kernels::StageOperands& operands_;
  kernels::TensorMaps<kStages>& all_maps_;
  kernels::StageMaps& maps_;
};

template <int kStages>
void describe_stages(const LaunchRequest& request, kernels::ChainParameters& parameters,
                     kernels::TensorMaps<kStages>& maps) {
  describe_launch(request, parameters);
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    StageDescriber(request, index, parameters, maps).describe();
  }
}

void describe_links(const LaunchRequest& request, kernels::LinkParameters& target) {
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
    target.stages[index] = {inlet.flags,
                            static_cast<int>(ceil_div(inlet.values.columns, kLinkColumns)),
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

kernels::ScaleSource source_of(const WeightScales& weight) {
  const ConstScales& scales = weight.scales;
  const bool is_one = scales.recipe == Recipe::kFp8Tensor;
  return {scales.data,
          scales.matrix_stride,
          is_one ? 0 : scales.row_stride,
          is_one ? 0 : scales.column_stride,
          weight.first_row,
          static_cast<std::int16_t>(weight.row_step),
          scales.recipe == Recipe::kFp8Row};
}

}  // namespace

void describe_scales(const LaunchRequest& request, kernels::ScaleSource& gate,
                     std::span<kernels::StageScales> stages) {
  const BoundChain& bound = request.bound;
  for (int index = 0; index < request.schedule.stage_count; ++index) {
    const int number = request.schedule.first_layer + index;
    const Layer& layer = bound.chain.layers()[number];
    if (layer.gate_scales) gate = source_of(*layer.gate_scales);
    const WeightScales weight = layer.scales.value_or(WeightScales{});
    stages[index] = {source_of(weight), bound.input_scales(number), bound.output_scales[number],
                     static_cast<int>(ceil_div(layer.weight.columns, fp8::kMxValues)),
                     weight.scales.format};
  }
}

void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::LongOperands& operands) {
  describe_stages(request, parameters, operands.maps);
  if (request.bound.links != nullptr) describe_links(request, operands.links);
}

void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::ShortOperands& operands) {
  describe_stages(request, parameters, operands.maps);
}

void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::ExpertOperands& operands) {
  describe_stages(request, parameters, operands.maps);
  const Experts& experts = request.experts->operands;
  operands.few_inputs =
      make_input_map(request.bound.outputs[0], kernels::kFewRows, request.schedule.precision);
  operands.schedule = request.experts->schedule;
  operands.x = request.schedule.first_layer == 0 ? experts.chain.x : ConstMatrix{};
  operands.results = request.bound.outputs[1];
  operands.out = experts.chain.out;
  operands.choices = experts.choices;
  operands.clamp = experts.clamp;
  operands.inverse_alpha = 1 / experts.clamp.alpha;
  operands.has_clamp = experts.clamp != GateClamp{};
}

void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::GroupOperands& operands) {
  describe_launch(request, parameters);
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

}  // namespace tilepipe::gpu
