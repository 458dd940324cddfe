#include "sim/call.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "plan/planner.hpp"
#include "sim/launch.hpp"
#include "sim/partitions.hpp"

namespace tilepipe::sim {
namespace {

using Kind = Step::Kind;

std::string_view name_of(Kind kind) {
  switch (kind) {
    case Kind::kFused: return "fused";
    case Kind::kLibrary: return "cublaslt";
    case Kind::kSummed: return "summed";
    case Kind::kSum: return "sum";
    case Kind::kCopy: return "copy";
    case Kind::kAllReduce: break;
  }
  return "all_reduce";
}

/// A layer as cuBLASLt runs it.
struct LibraryLayer {
  LayerShape product;
  /// The elements that a separate activation pass reads and writes for each token.
  std::int64_t pass_elements = 0;
};

LibraryLayer on_library(const LayerShape& layer) {
  const bool fits_epilogue = !layer.gated && (layer.activation == Activation::kIdentity ||
                                              layer.activation == Activation::kGeluTanh);
  if (fits_epilogue) return {layer};
  return {{.inputs = layer.inputs, .outputs = layer.weight_rows()},
          layer.weight_rows() + layer.outputs};
}

bool is_split(const Devices& devices) {
  return devices.are_partitions && devices.count > 1;
}

Machine machine_under(const Conditions& conditions) {
  return is_split(conditions.devices) ? shared_by_partitions(conditions.machine, conditions.power)
                                      : conditions.machine;
}

class Call {
 public:
  Call(const Conditions& conditions, const ParallelPlan& plan, std::int64_t tokens,
       Timeline* timeline)
      : conditions_(conditions),
        plan_(plan),
        tokens_(tokens),
        node_(engine_, machine_under(conditions), conditions.devices, conditions.power),
        world_{engine_, node_, timeline},
        steps_(plan.steps.size()) {
    for (const BufferPlan& buffer : plan.buffers) {
      const std::int64_t count = ceil_div(tokens, kTileRows) * ceil_div(buffer.width, kLinkColumns);
      flags_.emplace_back(buffer.has_flags ? count : 0, Latch(1));
    }
  }

  CallTimes play() {
    const int devices = plan_.topology.devices;
    std::vector<int> last_steps(queue_count(plan_), kNone);
    for (int index = 0, reducers = 0; index < std::ssize(steps_); ++index) {
      const Step& step = plan_.steps[index];
      if (step.kind == Kind::kAllReduce) {
        if (reducers++ % devices == 0) gatherings_.emplace_back(devices);
        steps_[index].gathering = &gatherings_.back();
      }
      engine_.spawn(run_step(index, std::exchange(last_steps[queue_of(plan_, step)], index)));
    }
    engine_.run();

    CallTimes times{.device_end_us = std::vector<double>(devices)};
    for (int index = 0; index < std::ssize(steps_); ++index) {
      double& end_us = times.device_end_us[plan_.steps[index].device];
      end_us = std::max(end_us, steps_[index].end_us);
    }
    for (int device = 0; device < devices; ++device) {
      times.latency_us = std::max(times.latency_us, times.device_end_us[device] + exit_us(device));
    }
    return times;
  }

 private:
  static constexpr int kNone = -1;

  struct StepState {
    Latch unfinished{1};
    double end_us = 0;
    Latch* gathering = nullptr;  ///< Counts the ranks that have yet to join its all-reduce.
  };

  /// Ranks meet in a small kernel at both ends of a call. In one process, events fork and join the
  /// caller's stream, which lies on the first GPU.
  [[nodiscard]] double exit_us(int device) const {
    const Machine& machine = node_.device();
    if (plan_.topology.devices == 1) return 0;
    if (plan_.topology.is_group) return machine.launch_us + machine.links.value().latency_us;
    return device > 0 || plan_.topology.shares_memory ? node_.event_us() : 0;
  }

  /// Fused steps need a small kernel to move the epoch on. Ranks do that as they meet.
  [[nodiscard]] double entry_us(int device) const {
    const bool adds_kernel =
        plan_.topology.devices > 1 && !plan_.topology.is_group &&
        std::ranges::find(plan_.steps, Kind::kFused, &Step::kind) != plan_.steps.end();
    return exit_us(device) + (adds_kernel ? node_.device().launch_us : 0);
  }

  [[nodiscard]] bool is_own_launch(const Step& step) const {
    return step.kind == Kind::kFused ||
           (step.kind == Kind::kLibrary && plan_.shape.main_loop() != MainLoop::k16Bit);
  }

  /// From when a node's `waits` for other queues are over until it runs.
  double start_us(int waits = 0) {
    const double queued_us =
        is_split(conditions_.devices) ? dispatcher_.delay_us(engine_.now_us(), 1 + waits) : 0;
    return queued_us + node_.device().launch_us;
  }

  Process run_step(int index, int previous) {
    const Step& step = plan_.steps[index];
    const Machine& machine = node_.device();
    if (previous != kNone) co_await steps_[previous].unfinished.wait();
    double ready_us = previous == kNone ? entry_us(step.device) : 0;
    for (const int earlier : step.after) {
      co_await steps_[earlier].unfinished.wait();
      if (plan_.steps[earlier].device == step.device) continue;
      ready_us = std::max(ready_us, steps_[earlier].end_us + node_.event_us());
    }
    co_await engine_.sleep(ready_us - engine_.now_us());

    const double begin_us = engine_.now_us();
    if (tokens_of(plan_, step, tokens_).size() > 0) {
      Latch running;
      co_await engine_.sleep(start_us(static_cast<int>(step.after.size())));
      if (is_own_launch(step)) {
        start(fused_kernel(step), running);
      } else if (step.kind == Kind::kLibrary) {
        running.add();
        engine_.spawn(run_library(step, running));
      } else if (step.kind == Kind::kAllReduce) {
        steps_[index].gathering->arrive(engine_);
        co_await steps_[index].gathering->wait();
        co_await engine_.sleep(all_reduce_us(machine.links.value(), plan_.topology.devices,
                                             bytes_at(step, step.targets.front())));
      } else if (step.on_copy_engine) {
        start_transfer(step, running);
      } else {
        start_pass(step, running);
      }
      co_await running.wait();
    }
    world_.record({.device = step.device,
                   .is_store = step.on_copy_engine,
                   .what = name_of(is_own_launch(step) ? Kind::kFused : step.kind),
                   .index = index,
                   .begin_us = begin_us});
    steps_[index].end_us = engine_.now_us();
    steps_[index].unfinished.arrive(engine_);
  }

  /// One launch for each layer, with the tiles and waves that suit that layer alone.
  Process run_library(const Step& step, Latch& running) {
    const ChainShape chain = shape_of(plan_, step, tokens_);
    for (int index = 0; index < chain.layer_count; ++index) {
      const LibraryLayer layer = on_library(chain.layers()[index]);
      const Product& product = step.products[index];
      const bool has_pass = layer.pass_elements > 0;
      StageWiring wiring{plan_.shards[product.shard].layer, FlagView{}};
      if (!has_pass) wiring.destinations = destinations_of(step, product);

      Latch busy;
      if (index > 0) co_await engine_.sleep(start_us());
      // cuBLASLt's memset node. Whole GPUs match their measured times without it.
      if (is_split(conditions_.devices)) co_await engine_.sleep(start_us());
      start({step.device, {chain.tokens, 1, {layer.product}}, {wiring}}, busy);
      co_await busy.wait();
      if (!has_pass) continue;
      co_await engine_.sleep(start_us());
      node_.stream(step.device,
                   static_cast<double>(chain.tokens * layer.pass_elements * kElementBytes), busy);
      if (!product.deliveries.empty()) {
        move(step.device, device_of(product.deliveries.front().target),
             bytes_at(step, product.deliveries.front().target), busy);
      }
      co_await busy.wait();
    }
    running.arrive(engine_);
  }

  /// A sum or a copy: SMs read and write wherever the places lie.
  void start_pass(const Step& step, Latch& running) {
    double bytes = 0;
    for (const Place& addend : step.addends) {
      bytes += bytes_at(step, addend);
      move(device_of(addend), step.device, bytes_at(step, addend), running);
    }
    for (const Place& target : step.targets) {
      bytes += bytes_at(step, target);
      move(step.device, device_of(target), bytes_at(step, target), running);
    }
    node_.stream(step.device, bytes, running);
  }

  void start_transfer(const Step& step, Latch& running) {
    const int from = device_of(step.addends.front());
    const int to = device_of(step.targets.front());
    if (!node_.is_remote(from, to)) return start_pass(step, running);
    node_.send(from, to, bytes_at(step, step.targets.front()), Node::Mover::kCopyEngine, running);
  }

  void move(int from, int to, double bytes, Latch& running) {
    if (node_.is_remote(from, to)) node_.send(from, to, bytes, Node::Mover::kSms, running);
  }

  void start(Kernel kernel, Latch& running) {
    // The planner knows nothing of bursts.
    const Plan plan =
        choose_plan(kernel.shape, {kHopperSpec, conditions_.machine, node_.device().sms});
    launches_.emplace_back(world_, std::move(kernel), plan, running);
  }

  Kernel fused_kernel(const Step& step) {
    Kernel kernel{step.device, shape_of(plan_, step, tokens_)};
    kernel.takes_turns = conditions_.takes_turns && step.kind == Kind::kFused;
    for (const Product& product : step.products) {
      StageWiring& wiring = kernel.stages.emplace_back();
      wiring.layer = plan_.shards[product.shard].layer;
      if (product.input) wiring.input = flags_at(step, *product.input);
      wiring.destinations = destinations_of(step, product);
    }
    for (const Place& addend : step.addends) kernel.addends.push_back(flags_at(step, addend));
    return kernel;
  }

  std::vector<Destination> destinations_of(const Step& step, const Product& product) {
    std::vector<Destination> destinations;
    for (const auto& [target, first_column] : product.deliveries) {
      destinations.push_back({device_of(target),
                              {first_column, first_column + target.columns.size()},
                              flags_at(step, target)});
    }
    return destinations;
  }

  FlagView flags_at(const Step& step, const Place& place) {
    const BufferPlan& buffer = plan_.buffers[place.buffer];
    if (step.kind != Kind::kFused || !buffer.has_flags) return {};
    const std::int64_t per_row = ceil_div(buffer.width, kLinkColumns);
    const std::int64_t first_row = tokens_of(plan_, step, tokens_).begin / kTileRows;
    return {&flags_[place.buffer][first_row * per_row + place.columns.begin / kLinkColumns],
            per_row};
  }

  [[nodiscard]] int device_of(const Place& place) const {
    return plan_.buffers[place.buffer].device;
  }

  [[nodiscard]] double bytes_at(const Step& step, const Place& place) const {
    return static_cast<double>(tokens_of(plan_, step, tokens_).size() * place.columns.size() *
                               kElementBytes);
  }

  const Conditions& conditions_;
  const ParallelPlan& plan_;
  std::int64_t tokens_;
  Engine engine_;
  Node node_;
  World world_;
  Dispatcher dispatcher_;
  std::vector<StepState> steps_;
  std::vector<std::vector<Latch>> flags_;
  std::deque<Latch> gatherings_;
  std::deque<Launch> launches_;
};

}  // namespace

CallTimes Simulator::play(const ParallelPlan& plan, std::int64_t tokens, Timeline* timeline) {
  return Call(conditions_, plan, tokens, timeline).play();
}

}  // namespace tilepipe::sim
