// Where the time of a traced call went.
#pragma once

#include <array>
#include <vector>

#include "tune/trace.hpp"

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

}  // namespace tilepipe
