#include "tune/trace_events.hpp"

#include <fmt/format.h>

#include <iterator>
#include <set>

namespace tilepipe {
namespace {

// A trace may have millions of events, so they go straight to text and not through a JSON tree.

int phase_track(int worker) {
  return 2 * worker + 1;  // Viewers take track 0 for the idle thread.
}

int signal_track(int worker) {
  return phase_track(worker) + 1;
}

void name_track(std::string& text, int track, std::string_view title) {
  fmt::format_to(std::back_inserter(text),
                 R"(,
{{"ph":"M","name":"thread_name","pid":1,"tid":{0},"args":{{"name":"{1}"}}}},
{{"ph":"M","name":"thread_sort_index","pid":1,"tid":{0},"args":{{"sort_index":{0}}}}})",
                 track, title);
}

void add_slice(std::string& text, int track, std::string_view what, const Interval& interval,
               const TracedTask& traced) {
  if (interval.duration_ns() == 0) return;
  const Task& work = traced.work;
  // Viewers colour slices by name, so the stage is part of it.
  fmt::format_to(std::back_inserter(text),
                 ",\n"
                 R"({{"ph":"X","name":"{0} {1}","cat":"{0}","pid":1,"tid":{2},"ts":{3:.3f},)"
                 R"("dur":{4:.3f},"args":{{"stage":{1},"ticket":{5},"rank":{6},"row_tile":{7},)"
                 R"("column_tile":{8},"split":{9},"k_begin":{10},"k_end":{11},)"
                 R"("input_wait_ns":{12}}}}})",
                 what, traced.layer, track, static_cast<double>(interval.begin_ns) / 1e3,
                 static_cast<double>(interval.duration_ns()) / 1e3, traced.ticket, traced.rank,
                 work.row_tile, work.column_tile, work.split, work.k_begin, work.k_end,
                 traced.input_wait_ns);
}

}  // namespace

std::string to_trace_events(const Trace& trace, std::string_view worker_noun) {
  std::string text = R"({"displayTimeUnit":"ns","traceEvents":[
{"ph":"M","name":"process_name","pid":1,"args":{"name":"tilepipe"}})";
  std::set<int> named;
  for (const TracedTask& traced : trace.tasks) {
    const int worker = traced.worker;
    if (named.insert(worker).second) {
      name_track(text, phase_track(worker), fmt::format("{} {:03}", worker_noun, worker));
      name_track(text, signal_track(worker), fmt::format("{} {:03} signals", worker_noun, worker));
    }
    for (const Phase phase : kPhases) {
      if (phase == Phase::kTail) continue;  // Idle time reads best as a blank.
      add_slice(text, phase_track(worker), name(phase), traced.during(phase), traced);
    }
    add_slice(text, signal_track(worker), "signal", traced.signal, traced);
  }
  text += "\n]}\n";
  return text;
}

}  // namespace tilepipe
