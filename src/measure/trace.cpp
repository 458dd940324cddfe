#include "measure/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "plan/norm_schedule.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

struct RecordedTask {
  TracedTask traced;
  TaskRecord record;
  bool awaits_tiles;
  bool publishes;
};

/// One launch's tasks, for each worker in the order that it ran them.
using Tracks = std::map<int, std::vector<RecordedTask>>;

Tracks sort_into_tracks(const RecordedLaunch& launch, std::span<const TaskRecord> records) {
  Tracks tracks;
  for (int ticket = 0; ticket < launch.ticket_count; ++ticket) {
    for (int rank = 0; rank < launch.cluster_size; ++rank) {
      const Task work = launch.task_of(ticket, rank);
      if (!work.has_tile || work.kind == StageKind::kRowPass) continue;
      TaskRecord record = records[launch.first_record + ticket * launch.cluster_size + rank];
      // The experts' weighted sum is all epilogue.
      const bool combines = work.kind == StageKind::kCombine;
      if (combines) record.first_data_ns = record.taken_ns;
      const StageRole& role = launch.roles[work.stage];
      if (record.stored_ns == 0) {
        throw DeviceError(fmt::format("trace: tile ({}, {}) of layer {} left no record",
                                      work.row_tile, work.column_tile, role.layer));
      }
      const auto worker = static_cast<int>(record.worker);
      const TracedTask traced{role.layer, ticket, rank, work, worker, {}, {}, record.input_wait_ns};
      const bool publishes = role.signals_peer || (!combines && launch.has_flag(work));
      tracks[worker].push_back({traced, record, work.stage > 0 || role.awaits_peer, publishes});
    }
  }
  // Blocks that take one tile each need not start in the order of their tickets.
  for (auto& [worker, track] : tracks) {
    std::ranges::stable_sort(track, {},
                             [](const RecordedTask& each) { return each.record.taken_ns; });
    // What is left of an epilogue once the next main loop runs counts as its signal.
    for (std::size_t i = 1; launch.has_epilogue_warps && i < track.size(); ++i) {
      TaskRecord& record = track[i - 1].record;
      const std::uint64_t busy_ns =
          std::max(track[i].record.taken_ns, track[i].record.first_data_ns);
      record.reduced_ns = std::min(record.reduced_ns, busy_ns);
      record.stored_ns = std::min(record.stored_ns, busy_ns);
    }
  }
  return tracks;
}

std::uint64_t first_start_ns(const Tracks& tracks) {
  std::uint64_t start_ns = UINT64_MAX;
  for (const auto& [worker, track] : tracks) {
    start_ns = std::min(start_ns, track.front().record.worker_start_ns);
  }
  return start_ns;
}

std::uint64_t last_end_ns(const Tracks& tracks) {
  std::uint64_t end_ns = 0;
  for (const auto& [worker, track] : tracks) {
    for (const RecordedTask& each : track) {
      end_ns = std::max({end_ns, each.record.stored_ns, each.record.published_ns});
    }
  }
  return end_ns;
}

/// Cuts the launch's time on one worker into phases. `launch` is counted from `origin_ns`.
void append_track(std::span<const RecordedTask> track, std::uint64_t origin_ns, Interval launch,
                  std::vector<TracedTask>& tasks) {
  const auto extend = [&](std::uint64_t begin_ns, std::uint64_t clock_ns) {
    const std::uint64_t end_ns = std::max(clock_ns, origin_ns) - origin_ns;
    return Interval{begin_ns, std::clamp(end_ns, begin_ns, launch.end_ns)};
  };
  std::uint64_t now_ns = launch.begin_ns;
  std::uint64_t signalled_ns = 0;
  for (const RecordedTask& each : track) {
    const TaskRecord& record = each.record;
    TracedTask& traced = tasks.emplace_back(each.traced);
    const auto pass = [&](Phase phase, std::uint64_t clock_ns) {
      now_ns = (traced.phases[static_cast<int>(phase)] = extend(now_ns, clock_ns)).end_ns;
    };
    const std::uint64_t ramp_end_ns = each.awaits_tiles ? record.taken_ns : record.first_data_ns;
    pass(Phase::kRamp, &each == &track.front() ? ramp_end_ns : 0);
    pass(Phase::kWaiting, record.first_data_ns);
    pass(Phase::kMainLoop, record.multiplied_ns);
    pass(Phase::kReduction, record.reduced_ns);
    pass(Phase::kEpilogue, record.stored_ns);
    // One thread publishes a worker's tiles, one after the other.
    traced.signal =
        extend(std::max(now_ns, signalled_ns), each.publishes ? record.published_ns : 0);
    signalled_ns = traced.signal.end_ns;
    pass(Phase::kTail, &each == &track.back() ? UINT64_MAX : 0);
  }
}

RecordedLaunch recorded_launch(const auto& schedule, std::size_t first_record) {
  return {schedule.ticket_count, schedule.cluster_size, first_record,
          [schedule](int ticket, int rank) { return task(schedule, ticket, rank); },
          [schedule](const Task& work) { return published_flag(schedule, work) >= 0; }};
}

}  // namespace

std::string_view name(Phase phase) {
  constexpr std::array<std::string_view, kPhases.size()> kNames{
      "ramp", "waiting", "main_loop", "reduction", "epilogue", "tail"};
  return kNames[static_cast<int>(phase)];
}

RecordedLaunch& TraceLayout::add(const Schedule& schedule, bool has_row_pass) {
  const auto ranks = static_cast<std::size_t>(schedule.cluster_size);
  if (has_row_pass) record_count += make_norm_schedule({}, schedule).ticket_count * ranks;
  RecordedLaunch& launch = launches.emplace_back(recorded_launch(schedule, record_count));
  for (int stage = 0; stage < kMaxLayers; ++stage)
    launch.roles[stage].layer = schedule.first_layer + stage;
  record_count += schedule.ticket_count * ranks;
  return launch;
}

RecordedLaunch& TraceLayout::add(const DecodeSchedule& schedule, const ActiveExperts& active) {
  RecordedLaunch& launch = launches.emplace_back(recorded_launch(schedule, record_count));
  launch.has_epilogue_warps = true;
  launch.task_of = [schedule, active](int ticket, int rank) {
    Task work = task(schedule, active.count, ticket, rank);
    if (schedule.stages[work.stage].stacking == Stacking::kOutputs)
      work.weight = active.ids[work.weight];
    return work;
  };
  for (int stage = 0; stage < schedule.stage_count; ++stage)
    launch.roles[stage].layer = schedule.stages[stage].layer;
  record_count += static_cast<std::size_t>(schedule.ticket_count) * schedule.cluster_size;
  return launch;
}

TraceLayout layout_of(const Program& program, const ActiveExperts& active) {
  TraceLayout layout;
  int layers = 0;
  for (const ProgramStep& step : program) {
    if (const auto* decode = std::get_if<DecodeKernelLaunch>(&step.action)) {
      if (decode->request->probe) layout.add(decode->request->schedule, active);
    }
    const auto* launch = std::get_if<KernelLaunch>(&step.action);
    if (launch == nullptr || !launch->request->probe) continue;
    const LaunchRequest& request = *launch->request;
    for (StageRole& role : layout.add(request.schedule, request.norm.task_count > 0).roles)
      role.layer += layers;
    if (request.ends_chain()) layers += request.bound.chain.layer_count;
  }
  return layout;
}

Trace make_trace(const TraceLayout& layout, std::span<const TaskRecord> records) {
  Trace trace;
  for (const RecordedLaunch& recorded : layout.launches) {
    const Tracks tracks = sort_into_tracks(recorded, records);
    if (tracks.empty()) continue;
    if (trace.tasks.empty()) trace.origin_ns = first_start_ns(tracks);
    // The gap between two launches is part of the second one's ramp.
    const Interval launch{trace.span_ns,
                          std::max(trace.span_ns, last_end_ns(tracks) - trace.origin_ns)};
    for (const auto& [worker, track] : tracks)
      append_track(track, trace.origin_ns, launch, trace.tasks);
    trace.span_ns = launch.end_ns;
  }
  return trace;
}

TraceBuffer::TraceBuffer(Device device, TraceLayout layout, int calls)
    : layout_(std::move(layout)),
      memory_(device, calls * layout_.record_count * sizeof(TaskRecord)) {
  memory_.fill(0);
}

std::vector<TaskRecord> TraceBuffer::records() const {
  std::vector<TaskRecord> last(layout_.record_count);
  const std::size_t bytes = last.size() * sizeof(TaskRecord);
  memory_.download(last.data(), bytes, memory_.bytes() - bytes);
  return last;
}

}  // namespace tilepipe
