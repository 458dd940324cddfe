// Plays one call of a parallel plan, without a residual.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/parallel_plan.hpp"
#include "sim/node.hpp"
#include "sim/timeline.hpp"

namespace tilepipe::sim {

struct Conditions {
  Machine machine;
  Devices devices = {};
  Power power = Power::kSustained;
  bool takes_turns = true;  ///< False shows what a producer would lose without link_turn_ns().
};

struct CallTimes {
  double latency_us = 0;
  /// When each device's last step ends. Zero for a device that has none.
  std::vector<double> device_end_us = {};
};

class Simulator {
 public:
  /// The machine must have links for several GPUs, and each partition at least one SM.
  explicit Simulator(Conditions conditions) : conditions_(std::move(conditions)) {}

  /// Throws std::logic_error if the plan waits for something that none of its steps does.
  CallTimes play(const ParallelPlan& plan, std::int64_t tokens, Timeline* timeline = nullptr);

 private:
  Conditions conditions_;
};

}  // namespace tilepipe::sim
