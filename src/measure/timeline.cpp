#include "measure/timeline.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace tilepipe {
namespace {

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

/// How long any of the chosen devices' workers was in a main loop.
template <typename Choice>
std::uint64_t covered_ns(const Timeline& timeline, Choice is_chosen) {
  std::vector<Interval> loops;
  for (int index = 0; index < std::ssize(timeline.devices); ++index) {
    if (!is_chosen(index)) continue;
    const DeviceTrace& device = timeline.devices[index];
    for (const TracedTask& traced : device.trace.tasks) {
      loops.push_back(device.placed(traced.during(Phase::kMainLoop)));
    }
  }
  std::ranges::sort(loops, {}, &Interval::begin_ns);
  std::uint64_t total_ns = 0;
  std::uint64_t reached_ns = 0;
  for (const Interval& loop : loops) {
    if (loop.end_ns <= reached_ns) continue;
    total_ns += loop.end_ns - std::max(loop.begin_ns, reached_ns);
    reached_ns = loop.end_ns;
  }
  return total_ns;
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

Timeline make_timeline(std::vector<DeviceTrace> devices, bool has_one_clock) {
  Timeline timeline{std::move(devices), has_one_clock};
  std::uint64_t origin_ns = UINT64_MAX;
  for (const DeviceTrace& device : timeline.devices) {
    if (!device.trace.tasks.empty()) origin_ns = std::min(origin_ns, device.trace.origin_ns);
  }
  for (DeviceTrace& device : timeline.devices) {
    if (device.trace.tasks.empty()) continue;
    device.offset_ns = has_one_clock ? device.trace.origin_ns - origin_ns : 0;
    timeline.span_ns = std::max(timeline.span_ns, device.offset_ns + device.trace.span_ns);
  }
  return timeline;
}

std::uint64_t multiplying_ns(const Timeline& timeline, int device) {
  return covered_ns(timeline, [device](int index) { return index == device; });
}

std::optional<std::uint64_t> overlapped_ns(const Timeline& timeline, int device) {
  if (!timeline.has_one_clock) return std::nullopt;
  return multiplying_ns(timeline, device) +
         covered_ns(timeline, [device](int index) { return index != device; }) -
         covered_ns(timeline, [](int /*index*/) { return true; });
}

std::vector<double> multiplying_workers(const Timeline& timeline, int device, int slices) {
  std::vector<double> workers(slices);
  if (timeline.span_ns == 0) return workers;
  const double slice_ns = static_cast<double>(timeline.span_ns) / slices;
  for (const TracedTask& traced : timeline.devices[device].trace.tasks) {
    const Interval loop = timeline.devices[device].placed(traced.during(Phase::kMainLoop));
    const double begin = static_cast<double>(loop.begin_ns) / slice_ns;
    const double end = static_cast<double>(loop.end_ns) / slice_ns;
    for (int slice = static_cast<int>(begin); slice < slices && slice < end; ++slice) {
      workers[slice] += std::min<double>(end, slice + 1) - std::max<double>(begin, slice);
    }
  }
  return workers;
}

}  // namespace tilepipe
