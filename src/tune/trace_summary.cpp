#include "tune/trace_summary.hpp"

#include <algorithm>
#include <set>

namespace tilepipe {
namespace {

double microseconds(std::uint64_t time_ns) {
  return static_cast<double>(time_ns) / 1e3;
}

void add_task(StageSummary& stage, const TracedTask& traced) {
  const double begin_us = microseconds(traced.during(Phase::kMainLoop).begin_ns);
  stage.begin_us = stage.tasks++ == 0 ? begin_us : std::min(stage.begin_us, begin_us);
  stage.end_us = std::max(stage.end_us, microseconds(traced.signal.end_ns));
  const auto average_in = [&](double& mean_us, std::uint64_t time_ns) {
    mean_us += (microseconds(time_ns) - mean_us) / stage.tasks;
  };
  for (std::size_t phase = 0; phase < kPhases.size(); ++phase) {
    average_in(stage.phase_us[phase], traced.phases[phase].duration_ns());
  }
  average_in(stage.signal_us, traced.signal.duration_ns());
  average_in(stage.input_wait_us, traced.input_wait_ns);
}

}  // namespace

TraceSummary summarize(const Trace& trace, int workers) {
  TraceSummary summary{.span_us = microseconds(trace.span_ns)};
  std::set<int> busy;
  std::array<std::uint64_t, kPhases.size()> total_ns{};
  std::uint64_t covered_ns = 0;
  for (const TracedTask& traced : trace.tasks) {
    busy.insert(traced.worker);
    if (traced.layer >= std::ssize(summary.stages)) summary.stages.resize(traced.layer + 1);
    add_task(summary.stages[traced.layer], traced);
    for (std::size_t phase = 0; phase < kPhases.size(); ++phase) {
      total_ns[phase] += traced.phases[phase].duration_ns();
      covered_ns += traced.phases[phase].duration_ns();
    }
  }
  summary.busy_workers = static_cast<int>(busy.size());
  summary.workers = std::max(workers, summary.busy_workers);
  // What no task covers is a worker's whole launch without one.
  total_ns[static_cast<int>(Phase::kTail)] += trace.span_ns * summary.workers - covered_ns;
  for (std::size_t phase = 0; phase < kPhases.size(); ++phase) {
    summary.phase_us[phase] = microseconds(total_ns[phase]) / summary.workers;
  }
  return summary;
}

}  // namespace tilepipe
