#include "sim/comparison.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/refuse.hpp"

namespace tilepipe::sim {
namespace {

constexpr std::string_view kOperation = "simulate";
/// Tiles times devices. That many take about a minute and a gigabyte.
constexpr double kMostTiles = 1 << 24;

void validate_devices(const Machine& machine, const Devices& devices, Tensors tensors) {
  if (devices.count < 1 || devices.count > kMostDevices) {
    refuse(kOperation, "there are {} devices, but must be 1 to {}", devices.count, kMostDevices);
  }
  if (devices.are_partitions) {
    if (tensors == Tensors::kEvery) {
      refuse(kOperation, "partitions share one x and one y, so tensors cannot be on every one");
    }
    if (sms_of_each(machine, devices) == 0) {
      refuse(kOperation, "the {} SMs of {} do not split into {} partitions", machine.sms,
             machine.name, devices.count);
    }
  } else if (devices.count > 1 && !machine.links) {
    refuse(kOperation, "{} GPUs need the field links, which is missing in the machine {}",
           devices.count, machine.name);
  } else if (machine.links && devices.count > machine.links->gpus) {
    refuse(kOperation, "{} GPUs were asked for, but links.gpus of the machine {} is {}",
           devices.count, machine.name, machine.links->gpus);
  }
}

void validate_size(const ChainShape& shape, int devices) {
  if (shape.tokens < 1) refuse(kOperation, "tokens is {}, but must be at least 1", shape.tokens);
  double tiles = 0;
  for (const LayerShape& layer : shape.layers()) {
    tiles +=
        static_cast<double>(ceil_div(shape.tokens, kTileRows) *
                            ceil_div(std::max(layer.inputs, layer.weight_rows()), kMaxTileWidth));
  }
  if (tiles * devices > kMostTiles) {
    refuse(kOperation,
           "{} tokens make {:.0f} tiles, but on {} devices at most {:.0f} can be played",
           shape.tokens, tiles, devices, kMostTiles / devices);
  }
}

/// Each step then waits for the earlier copies that leave its device.
void serialize_copies(ParallelPlan& plan) {
  std::vector<std::vector<int>> pending(plan.topology.devices);
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    Step& step = plan.steps[index];
    if (step.on_copy_engine) {
      pending[plan.buffers[step.addends.front().buffer].device].push_back(index);
      continue;
    }
    for (const int copy : std::exchange(pending[step.device], {})) {
      if (std::ranges::count(step.after, copy) == 0) step.after.push_back(copy);
    }
  }
}

}  // namespace

void validate(const Scenario& scenario) {
  validate_devices(scenario.conditions.machine, scenario.conditions.devices, scenario.tensors);
  validate_size(scenario.shape, scenario.conditions.devices.count);
}

Comparison::Comparison(const Scenario& scenario)
    : scenario_(scenario), simulator_(scenario.conditions) {
  validate(scenario);
}

Topology Comparison::topology_for(Strategy strategy) const {
  const Devices& devices = scenario_.conditions.devices;
  const bool has_links = !devices.are_partitions && devices.count > 1;
  const bool is_pipeline = strategy == Strategy::kPipeline || strategy == Strategy::kMicroBatch;
  const bool is_group =
      scenario_.tensors == Tensors::kUsual ? !is_pipeline : scenario_.tensors == Tensors::kEvery;
  return {.devices = devices.count,
          .is_group = has_links && is_group,
          .shares_memory = devices.are_partitions,
          .has_nccl = has_links};
}

Prediction Comparison::predict(Strategy strategy) {
  return predict_with(strategy, [](ParallelPlan&) {});
}

Prediction Comparison::predict_serial_copies() {
  return predict_with(Strategy::kMicroBatch, serialize_copies);
}

Prediction Comparison::predict_with(Strategy strategy, void (*change)(ParallelPlan&)) {
  const ChainShape& shape = scenario_.shape;
  const Topology topology = topology_for(strategy);
  std::optional<Prediction> best;
  for (const int count :
       micro_batch_counts(make_parallel_plan(shape, topology, strategy), shape.tokens)) {
    ParallelPlan plan = make_parallel_plan(shape, topology, strategy, count);
    change(plan);
    CallTimes times = simulator_.play(plan, shape.tokens);
    if (!best || times.latency_us < best->times.latency_us) {
      best = {strategy, topology.is_group, count, std::move(times)};
    }
  }
  return best.value();
}

Timeline Comparison::timeline_of(const Prediction& prediction) {
  const ParallelPlan plan = make_parallel_plan(scenario_.shape, topology_for(prediction.strategy),
                                               prediction.strategy, prediction.micro_batches);
  Timeline timeline;
  simulator_.play(plan, scenario_.shape.tokens, &timeline);
  return timeline;
}

double Comparison::one_gpu_us() const {
  return alone_us(Strategy::kPipeline);
}

double Comparison::one_gpu_library_us() const {
  return alone_us(Strategy::kMicroBatch);
}

double Comparison::alone_us(Strategy strategy) const {
  const ParallelPlan plan = make_parallel_plan(scenario_.shape, {}, strategy);
  return Simulator({.machine = scenario_.conditions.machine, .power = scenario_.conditions.power})
      .play(plan, scenario_.shape.tokens)
      .latency_us;
}

}  // namespace tilepipe::sim
