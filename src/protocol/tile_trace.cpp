#include "protocol/tile_trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <tuple>

#include "protocol/close_run.hpp"

namespace tilepipe::protocol {
namespace {

std::string escape_for_json(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    const bool is_plain = code >= ' ' && letter != '"' && letter != '\\';
    escaped += is_plain ? std::string(1, letter) : fmt::format("\\u{:04x}", code);
  }
  return escaped;
}

/// A run that went wrong leaves some tiles with no times, or with those of two runs.
bool is_whole(const TileTimes& times) {
  return times.asked_ns != 0 && times.taken_ns <= times.finished_ns;
}

void add_stage(std::string& text, int process, const TracedStage& stage, std::uint64_t origin_ns) {
  fmt::format_to(std::back_inserter(text),
                 R"({0}
{{"ph":"M","name":"process_name","pid":{1},"args":{{"name":"{2}"}}}})",
                 process == 1 ? "" : ",", process, escape_for_json(stage.name));
  std::vector<int> order(stage.tiles.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int tile) { return stage.tiles[tile].asked_ns; });

  std::vector<std::uint64_t> busy_until_ns;
  for (const int tile : order) {
    const TileTimes& times = stage.tiles[tile];
    if (!is_whole(times)) continue;
    const std::size_t track =
        std::ranges::find_if(busy_until_ns, [&](auto end_ns) { return end_ns <= times.asked_ns; }) -
        busy_until_ns.begin();
    if (track == busy_until_ns.size()) busy_until_ns.emplace_back();
    busy_until_ns[track] = times.signalled_ns;
    for (const auto& [phase, begin_ns, end_ns] :
         {std::tuple("wait", times.asked_ns, times.taken_ns),
          std::tuple("work", times.taken_ns, times.finished_ns),
          std::tuple("signal", times.finished_ns, times.signalled_ns)}) {
      // Viewers want a track's number to be unlike that of any process or other track.
      fmt::format_to(std::back_inserter(text),
                     R"(,
{{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"tile":{}}}}})",
                     phase, process, (track + 1) * kMostStages + process,
                     static_cast<double>(begin_ns - origin_ns) / 1e3,
                     static_cast<double>(end_ns - begin_ns) / 1e3, tile);
    }
  }
}

}  // namespace

std::string to_trace_events(const std::vector<TracedStage>& stages) {
  std::uint64_t origin_ns = std::numeric_limits<std::uint64_t>::max();
  for (const TracedStage& stage : stages) {
    for (const TileTimes& times : stage.tiles) {
      if (is_whole(times)) origin_ns = std::min(origin_ns, times.asked_ns);
    }
  }
  std::string text = R"({"displayTimeUnit":"ns","otherData":{"format_version":1},"traceEvents":[)";
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    add_stage(text, stage + 1, stages[stage], origin_ns);
  }
  return text + "\n]}\n";
}

}  // namespace tilepipe::protocol
