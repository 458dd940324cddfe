#include "sim/timeline.hpp"

#include <fmt/format.h>

#include <cmath>
#include <set>
#include <utility>

#include "measure/trace_events.hpp"

namespace tilepipe::sim {
namespace {

int track_of(const Slice& slice) {
  return 2 * slice.cluster + (slice.is_store ? 4 : 3);
}

std::string track_title(const Slice& slice) {
  if (slice.cluster == Slice::kNoCluster) return slice.is_store ? "copy engine" : "steps";
  return fmt::format("cluster {:03}{}", slice.cluster, slice.is_store ? " stores" : "");
}

/// Rounding both ends, and not the duration, keeps adjacent slices from overlapping.
std::uint64_t to_whole_ns(double time_us) {
  return std::llround(time_us * 1e3);
}

}  // namespace

std::string to_trace_events(const Timeline& timeline, std::string_view device_noun) {
  TraceEvents events(/*is_simulated=*/true);
  std::set<int> devices;
  std::set<std::pair<int, int>> tracks;
  for (const Slice& slice : timeline) {
    const TraceEvents::Track track{slice.device + 1, track_of(slice)};
    if (devices.insert(slice.device).second)
      events.name_process(track.process, fmt::format("simulated {} {}", device_noun, slice.device));
    if (tracks.emplace(track.process, track.number).second)
      events.name_track(track, track_title(slice));
    events.add_slice(track, slice.what, slice.index,
                     {to_whole_ns(slice.begin_us), to_whole_ns(slice.end_us)});
  }
  return events.text();
}

}  // namespace tilepipe::sim
