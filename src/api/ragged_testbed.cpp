#include "api/ragged_testbed.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "api/backends.hpp"
#include "plan/ragged_schedule.hpp"
#include "tune/random_block.hpp"

namespace tilepipe {
namespace {

/// The launches of one call, with bounds for their counts of tickets.
std::vector<std::pair<Schedule, ExpertSchedule>> expert_launches(const ExpertShape& shape,
                                                                 const Plan& plan, bool pipelined) {
  const int stages = pipelined ? kExpertStages : 1;
  std::vector<std::pair<Schedule, ExpertSchedule>> launches;
  for (int first = 0; first < kExpertStages; first += stages) {
    launches.push_back(make_schedule(shape, plan, first, stages));
  }
  return launches;
}

}  // namespace

std::vector<TaskRecord> ProbedRecording::records() const {
  std::vector<TaskRecord> last(count);
  const std::size_t bytes = count * sizeof(TaskRecord);
  buffer.download(last.data(), bytes, buffer.bytes() - bytes);
  return last;
}

Execution RaggedTestbed::execution_on(CUstream_st* stream, const Options& options) const {
  return {device_, stream, {workspace_.data(), workspace_.bytes()}, options};
}

void* RaggedTestbed::allocate_outputs(std::size_t bytes) {
  outputs_ = Buffer(device_, bytes);
  return outputs_.data();
}

Recording RaggedTestbed::record(const Options& options, const std::optional<Plan>& forced) {
  return timer_.record(calls_, [this, options, forced](CUstream_st* stream, int index) {
    call(index, execution_on(stream, options), {.plan = forced});
  });
}

ProbedRecording RaggedTestbed::record_probed(const Options& options) {
  const std::size_t count = count_records(options);
  Buffer buffer(device_, calls_ * count * sizeof(TaskRecord));
  buffer.fill(0);
  auto* records = static_cast<TaskRecord*>(buffer.data());
  const auto probed = [this, options, records, count](CUstream_st* stream, int index) {
    call(index, execution_on(stream, options), {.probe = Probe{records + index * count}});
  };
  return {timer_.record(calls_, probed), buffer, count};
}

double RaggedTestbed::error_of(const Recording& recording, double duration_us) {
  outputs_.fill(0xFF);
  workspace_.fill(0xFF);
  recording(duration_us);
  return error();
}

ExpertTestbed::ExpertTestbed(ExpertData data, const Options& options)
    : RaggedTestbed(data.device, data.rotations), data_(std::move(data)) {
  const HostRouting& routing = data_.routing;
  const auto upload = [&](const auto& values) {
    return ConstMatrix{data_.buffers.emplace_back(uploaded(device(), values)).data(),
                       routing.tokens, routing.top_k};
  };
  MoeArguments arguments = data_.arguments;
  arguments.expert_weights = upload(routing.weights);
  arguments.has_fp32_weights = true;
  arguments.out = {allocate_outputs(routing.tokens * arguments.down.rows * kElementBytes),
                   routing.tokens, arguments.down.rows};
  const auto experts = static_cast<int>(arguments.down.count);
  for (int turn = 1; turn <= data_.rotations; ++turn) {
    std::vector<std::int32_t> ids = routing.ids;
    for (std::int32_t& id : ids) id = (id + turn * experts / data_.rotations) % experts;
    arguments.expert_ids = upload(ids);
    rotations_.push_back(make_experts(arguments));
  }
  const Execution execution{.device = device(), .options = options};
  shape_ = shape_of(rotations_.back());
  if (routing.tokens > 0) {
    Arena arena(nullptr);
    const StagedExperts staged =
        stage_operands(rotations_.back(), takes_quantized(execution), arena);
    shape_ = shape_of(staged.experts);
    dequantizes_ = !staged.expansions.empty();
  }
  allocate_workspace(std::max(workspace_size(rotations_.back(), {.device = device()}),
                              workspace_size(rotations_.back(), execution)));
  reference_.emplace(device(), rotations_.back(), routing.choices());
}

Route ExpertTestbed::route(const Options& options) const {
  return route_of(rotations_.back(), {.device = device(), .options = options});
}

void ExpertTestbed::call(int index, const Execution& execution, const Overrides& overrides) const {
  run(rotations_[index], execution, overrides);
}

std::vector<std::uint16_t> ExpertTestbed::output() const {
  std::vector<std::uint16_t> values(outputs().bytes() / kElementBytes);
  if (!values.empty()) outputs().download(values.data(), outputs().bytes());
  return values;
}

std::size_t ExpertTestbed::count_records(const Options& options) const {
  std::size_t count = 0;
  for (const auto& launch : expert_launches(shape_, *route(options).plan, options.pipelined)) {
    count += record_count({&launch.first, 1});
  }
  return count;
}

Trace ExpertTestbed::trace(const Options& options, std::span<const TaskRecord> records) const {
  // Sorting again on the host gives the table of tiles that the device made.
  int row_tiles = 0;
  std::vector<TileGroup> groups(most_row_tiles(shape_));
  std::vector<int> token_of_row(most_sorted_rows(shape_));
  std::vector<SlotPlace> places(shape_.slots());
  std::vector<RecordedLaunch> launches;
  for (auto launch : expert_launches(shape_, *route(options).plan, options.pipelined)) {
    launch.second.routing = {&row_tiles, groups.data(), token_of_row.data(), places.data(),
                             nullptr};
    if (launches.empty()) tilepipe::route(routing().choices(), launch.second);
    RecordedLaunch& recorded = launches.emplace_back(RecordedLaunch{launch.first, records});
    recorded.schedule.ticket_count = ticket_count(launch.first, launch.second, row_tiles);
    recorded.ragged_task = [launch, row_tiles](int ticket, int rank) {
      return task(launch.first, launch.second, row_tiles, ticket, rank);
    };
    for (int stage = 0; stage < kExpertStages; ++stage) {
      recorded.roles[stage].layer = launch.first.first_layer + stage;
    }
    records = records.subspan(record_count({&launch.first, 1}));
  }
  return make_trace(launches);
}

GroupTestbed::GroupTestbed(Device device, DType dtype, std::span<const ChainShape> shapes)
    : RaggedTestbed(device, 1), shapes_(shapes.begin(), shapes.end()) {
  const auto add = [&](std::int64_t rows, std::int64_t columns, float scale) {
    const Buffer& buffer = buffers_.emplace_back(device, rows * columns * kElementBytes);
    fill_random(device, dtype, buffer, scale, static_cast<std::uint32_t>(buffers_.size()));
    return ConstMatrix{buffer.data(), rows, columns};
  };
  std::int64_t elements = 0;
  for (const ChainShape& shape : shapes) elements += shape.tokens * shape.layers()[0].outputs;
  auto* next = static_cast<std::uint16_t*>(allocate_outputs(elements * kElementBytes));
  std::vector<ConstMatrix> inputs;
  std::vector<ConstMatrix> weights;
  std::vector<Matrix> outs;
  for (const ChainShape& shape : shapes) {
    const LayerShape& layer = shape.layers()[0];
    inputs.push_back(add(shape.tokens, layer.inputs, 1.0F));
    weights.push_back(
        add(layer.outputs, layer.inputs, 1.0F / std::sqrt(static_cast<float>(layer.inputs))));
    outs.push_back({next, shape.tokens, layer.outputs});
    next += shape.tokens * layer.outputs;
  }
  groups_ = make_groups({dtype, inputs, weights, outs});
  allocate_workspace(workspace_size(groups_, {.device = device}));
  for (const Chain& group : groups_) references_.emplace_back(device, group);
}

Route GroupTestbed::route(const Options& options) const {
  return route_of(groups_, {.device = device(), .options = options});
}

void GroupTestbed::call(int /*index*/, const Execution& execution,
                        const Overrides& overrides) const {
  run(groups_, execution, overrides);
}

std::size_t GroupTestbed::count_records(const Options& options) const {
  const Schedule schedule = make_schedule(shapes_, *route(options).plan).first;
  return record_count({&schedule, 1});
}

double GroupTestbed::error() const {
  double worst = 0;
  for (const SpotCheck& reference : references_) {
    const double each = reference.error();
    if (std::isnan(each)) return each;
    worst = std::max(worst, each);
  }
  return worst;
}

}  // namespace tilepipe
