// Where the time of a traced call went: on each device, and on one time line for all of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "measure/trace.hpp"

namespace tilepipe {

/// Indexed by Phase.
using PhaseTimes = std::array<double, kPhases.size()>;

struct StageSummary {
  int tasks = 0;
  double begin_us = 0;  ///< Its first main loop starts.
  double end_us = 0;    ///< Its last epilogue or signal ends.
  // The rest are means over its tasks.
  PhaseTimes phase_us = {};
  double signal_us = 0;
  double input_wait_us = 0;
};

struct TraceSummary {
  double span_us = 0;
  int workers = 0;
  int busy_workers = 0;  ///< Those that had a task.
  /// Means over the workers. They add up to the span.
  PhaseTimes phase_us = {};
  std::vector<StageSummary> stages = {};
};

/// `workers` is how many the call could have used; if the trace has more, those count.
TraceSummary summarize(const Trace& trace, int workers);

struct DeviceTrace {
  std::string name;
  /// Without tasks if the device had no fused step.
  Trace trace = {};
  /// Where the trace's time zero lies on the time line.
  std::uint64_t offset_ns = 0;

  [[nodiscard]] Interval placed(Interval own) const {
    return {offset_ns + own.begin_ns, offset_ns + own.end_ns};
  }
};

struct Timeline {
  std::vector<DeviceTrace> devices;
  /// Otherwise every device starts at zero, and the times of two cannot be compared.
  bool has_one_clock = false;
  std::uint64_t span_ns = 0;
};

Timeline make_timeline(std::vector<DeviceTrace> devices, bool has_one_clock);

/// How long at least one of the device's workers was in a main loop.
std::uint64_t multiplying_ns(const Timeline& timeline, int device);
/// The part of that time in which another device was in one too. Nothing without one clock.
std::optional<std::uint64_t> overlapped_ns(const Timeline& timeline, int device);

/// Cuts the span into equal slices, and gives the mean number of workers in a main loop in each.
std::vector<double> multiplying_workers(const Timeline& timeline, int device, int slices);

}  // namespace tilepipe
