// Chrome's JSON format of trace events, which Perfetto opens.
#pragma once

#include <string>
#include <string_view>

#include "measure/timeline.hpp"

namespace tilepipe {

/// A trace may have millions of events, so they go straight to text and not through a JSON tree.
class TraceEvents {
 public:
  /// Viewers take track 0 for the idle thread.
  struct Track {
    int process;
    int number;
  };

  explicit TraceEvents(bool is_simulated = false);

  void name_process(int process, std::string_view title);
  void name_track(Track track, std::string_view title);
  /// Viewers colour slices by name, so `index` is part of it. `arguments` are members of an object.
  void add_slice(Track track, std::string_view what, int index, Interval interval,
                 std::string_view arguments = "");
  [[nodiscard]] std::string text() const {
    return text_.substr(0, text_.find_last_not_of(',') + 1) + "\n]}\n";
  }

 private:
  void add_name(std::string_view kind, const std::string& ids, int order, std::string_view title);

  std::string text_;  ///< A comma follows each event.
};

/// Each device is a process. Each worker has a track "<worker_noun> N" of phases, and under it one
/// of signals.
std::string to_trace_events(const Timeline& timeline, std::string_view worker_noun);

}  // namespace tilepipe
