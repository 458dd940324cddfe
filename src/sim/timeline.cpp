#include "sim/timeline.hpp"

#include <fmt/format.h>

#include <cmath>
#include <iterator>
#include <set>
#include <utility>

namespace tilepipe::sim {
namespace {

int track_of(const Slice& slice) {
  return 2 * slice.cluster + (slice.is_store ? 4 : 3);  // Viewers take track 0 for the idle thread.
}

std::string track_title(const Slice& slice) {
  if (slice.cluster == Slice::kNoCluster) return slice.is_store ? "copy engine" : "steps";
  return fmt::format("cluster {:03}{}", slice.cluster, slice.is_store ? " stores" : "");
}

/// Rounding both ends, and not the duration, keeps adjacent slices from overlapping.
double to_whole_ns(double time_us) {
  return std::round(time_us * 1e3) / 1e3;
}

}  // namespace

std::string to_trace_events(const Timeline& timeline, std::string_view device_noun) {
  std::string text =
      R"({"displayTimeUnit":"ns","otherData":{"format_version":1,"simulated":true},"traceEvents":[)";
  const char* separator = "\n";
  const auto next_event = [&] {
    return std::back_inserter(text += std::exchange(separator, ",\n"));
  };
  std::set<int> devices;
  std::set<std::pair<int, int>> tracks;
  for (const Slice& slice : timeline) {
    const int process = slice.device + 1;
    const int track = track_of(slice);
    if (devices.insert(process).second) {
      fmt::format_to(
          next_event(),
          R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":"simulated {} {}"}}}})",
          process, device_noun, slice.device);
    }
    if (tracks.emplace(process, track).second) {
      fmt::format_to(
          next_event(),
          R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})", process,
          track, track_title(slice));
    }
    const double begin_us = to_whole_ns(slice.begin_us);
    fmt::format_to(next_event(),
                   R"({{"ph":"X","name":"{0} {1}","cat":"{0}","pid":{2},"tid":{3},)"
                   R"("ts":{4:.3f},"dur":{5:.3f}}})",
                   slice.what, slice.index, process, track, begin_us,
                   to_whole_ns(slice.end_us) - begin_us);
  }
  return text + "\n]}\n";
}

}  // namespace tilepipe::sim
