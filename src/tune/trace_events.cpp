#include "tune/trace_events.hpp"

#include <fmt/format.h>

#include <iterator>
#include <set>

namespace tilepipe {
namespace {

// A trace may have millions of events, so they go straight to text and not through a JSON tree.

constexpr std::string_view kEventsBegin =
    R"({"displayTimeUnit":"ns","otherData":{"format_version":1},"traceEvents":[)";
constexpr std::string_view kEventsEnd = "\n]}\n";

struct Process {
  int id = 1;
  std::string_view title = "tilepipe";
  std::uint64_t offset_ns = 0;
};

/// Viewers take track 0 for the idle thread, and expect no number in two processes.
int phase_track(const Process& process, int worker) {
  constexpr int kTracksPerProcess = 100'000;
  return (process.id - 1) * kTracksPerProcess + 2 * worker + 1;
}

void name_track(std::string& text, const Process& process, int track, std::string_view title) {
  fmt::format_to(std::back_inserter(text),
                 R"(,
{{"ph":"M","name":"thread_name","pid":{2},"tid":{0},"args":{{"name":"{1}"}}}},
{{"ph":"M","name":"thread_sort_index","pid":{2},"tid":{0},"args":{{"sort_index":{0}}}}})",
                 track, title, process.id);
}

void add_slice(std::string& text, const Process& process, int track, std::string_view what,
               const Interval& interval, const TracedTask& traced) {
  if (interval.duration_ns() == 0) return;
  const Task& work = traced.work;
  // Viewers colour slices by name, so the stage is part of it.
  fmt::format_to(
      std::back_inserter(text),
      ",\n"
      R"({{"ph":"X","name":"{0} {1}","cat":"{0}","pid":{13},"tid":{2},"ts":{3:.3f},)"
      R"("dur":{4:.3f},"args":{{"stage":{1},"ticket":{5},"rank":{6},"row_tile":{7},)"
      R"("column_tile":{8},"split":{9},"k_begin":{10},"k_end":{11},)"
      R"("input_wait_ns":{12}}}}})",
      what, traced.layer, track, static_cast<double>(process.offset_ns + interval.begin_ns) / 1e3,
      static_cast<double>(interval.duration_ns()) / 1e3, traced.ticket, traced.rank, work.row_tile,
      work.column_tile, work.split, work.k_begin, work.k_end, traced.input_wait_ns, process.id);
}

void add_process(std::string& text, const Process& process, const Trace& trace,
                 std::string_view worker_noun) {
  if (process.id > 1) text += ',';
  fmt::format_to(std::back_inserter(text),
                 R"(
{{"ph":"M","name":"process_name","pid":{0},"args":{{"name":"{1}"}}}},
{{"ph":"M","name":"process_sort_index","pid":{0},"args":{{"sort_index":{0}}}}})",
                 process.id, process.title);
  std::set<int> named;
  for (const TracedTask& traced : trace.tasks) {
    const int phases = phase_track(process, traced.worker);
    const int signals = phases + 1;
    if (named.insert(traced.worker).second) {
      const std::string title = fmt::format("{} {:03}", worker_noun, traced.worker);
      name_track(text, process, phases, title);
      name_track(text, process, signals, title + " signals");
    }
    for (const Phase phase : kPhases) {
      if (phase == Phase::kTail) continue;  // Idle time reads best as a blank.
      add_slice(text, process, phases, name(phase), traced.during(phase), traced);
    }
    add_slice(text, process, signals, "signal", traced.signal, traced);
  }
}

}  // namespace

std::string to_trace_events(const Trace& trace, std::string_view worker_noun) {
  std::string text(kEventsBegin);
  add_process(text, {}, trace, worker_noun);
  text += kEventsEnd;
  return text;
}

std::string to_trace_events(const Timeline& timeline, std::string_view worker_noun) {
  std::string text(kEventsBegin);
  int id = 0;
  for (const DeviceTrace& device : timeline.devices) {
    add_process(text, {++id, device.name, device.offset_ns}, device.trace, worker_noun);
  }
  text += kEventsEnd;
  return text;
}

}  // namespace tilepipe
