#include "measure/trace_events.hpp"

#include <fmt/format.h>

#include <iterator>
#include <set>

namespace tilepipe {
namespace {

/// Viewers expect no track's number in two processes.
constexpr int kTracksPerProcess = 100'000;

void add_device(TraceEvents& events, int process, const DeviceTrace& device,
                std::string_view worker_noun) {
  events.name_process(process, device.name);
  std::set<int> named;
  for (const TracedTask& traced : device.trace.tasks) {
    const TraceEvents::Track phases{process,
                                    (process - 1) * kTracksPerProcess + 2 * traced.worker + 1};
    const TraceEvents::Track signals{process, phases.number + 1};
    if (named.insert(traced.worker).second) {
      const std::string title = fmt::format("{} {:03}", worker_noun, traced.worker);
      events.name_track(phases, title);
      events.name_track(signals, title + " signals");
    }
    const Task& work = traced.work;
    const std::string arguments =
        fmt::format(R"("stage":{},"ticket":{},"rank":{},"row_tile":{},"column_tile":{},"split":{},)"
                    R"("k_begin":{},"k_end":{},"input_wait_ns":{})",
                    traced.layer, traced.ticket, traced.rank, work.row_tile, work.column_tile,
                    work.split, work.k_begin, work.k_end, traced.input_wait_ns);
    const auto add = [&](TraceEvents::Track track, std::string_view what, Interval own) {
      if (own.duration_ns() > 0)
        events.add_slice(track, what, traced.layer, device.placed(own), arguments);
    };
    for (const Phase phase : kPhases) {
      // Idle time reads best as a blank.
      if (phase != Phase::kTail) add(phases, name(phase), traced.during(phase));
    }
    add(signals, "signal", traced.signal);
  }
}

}  // namespace

TraceEvents::TraceEvents(bool is_simulated)
    : text_(fmt::format(
          R"({{"displayTimeUnit":"ns","otherData":{{"format_version":1{}}},"traceEvents":[)",
          is_simulated ? R"(,"simulated":true)" : "")) {}

void TraceEvents::name_process(int process, std::string_view title) {
  add_name("process", fmt::format(R"("pid":{})", process), process, title);
}

void TraceEvents::name_track(Track track, std::string_view title) {
  add_name("thread", fmt::format(R"("pid":{},"tid":{})", track.process, track.number), track.number,
           title);
}

void TraceEvents::add_name(std::string_view kind, const std::string& ids, int order,
                           std::string_view title) {
  fmt::format_to(std::back_inserter(text_), R"(
{{"ph":"M","name":"{0}_name",{1},"args":{{"name":"{2}"}}}},
{{"ph":"M","name":"{0}_sort_index",{1},"args":{{"sort_index":{3}}}}},)",
                 kind, ids, title, order);
}

void TraceEvents::add_slice(Track track, std::string_view what, int index, Interval interval,
                            std::string_view arguments) {
  fmt::format_to(std::back_inserter(text_), R"(
{{"ph":"X","name":"{0} {1}","cat":"{0}","pid":{2},"tid":{3},"ts":{4:.3f},"dur":{5:.3f},"args":{{{6}}}}},)",
                 what, index, track.process, track.number, microseconds(interval.begin_ns),
                 microseconds(interval.duration_ns()), arguments);
}

std::string to_trace_events(const Timeline& timeline, std::string_view worker_noun) {
  TraceEvents events;
  int process = 0;
  for (const DeviceTrace& device : timeline.devices)
    add_device(events, ++process, device, worker_noun);
  return events.text();
}

}  // namespace tilepipe
