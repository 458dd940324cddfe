// What each simulated device did when.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tilepipe::sim {

struct Slice {
  static constexpr int kNoCluster = -1;

  int device = 0;
  int cluster = kNoCluster;  ///< None for a whole step.
  bool is_store = false;     ///< A cluster's store warp, or a device's copy engine.
  std::string_view what = {};
  int index = 0;  ///< The layer of a cluster's task, or a step's place in its plan.
  double begin_us = 0;
  double end_us = 0;
};

using Timeline = std::vector<Slice>;

/// Chrome's trace event format, which Perfetto opens. Each device is a process.
std::string to_trace_events(const Timeline& timeline, std::string_view device_noun);

}  // namespace tilepipe::sim
