#include "scheduler_race.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench_figures.hpp"
#include "traced_call.hpp"

namespace tilepipe::cli {
namespace {

/// An SM is busy from a task's first operands to the end of its epilogue.
void find_busy_times(std::span<const TaskRecord> records, int workers, SchedulerLane& lane) {
  std::map<std::uint64_t, double> busy_us;
  for (const TaskRecord& record : records) {
    const std::uint64_t begin_ns = std::max(record.taken_ns, record.first_data_ns);
    if (record.stored_ns == 0 || record.stored_ns < begin_ns) continue;
    busy_us[record.worker] += static_cast<double>(record.stored_ns - begin_ns) / 1e3;
  }
  std::vector<double> times_us;
  times_us.reserve(busy_us.size());
  for (const auto& [worker, time_us] : busy_us) times_us.push_back(time_us);
  times_us.resize(std::max<std::size_t>(times_us.size(), workers));
  lane.least_busy_us = std::ranges::min(times_us);
  lane.most_busy_us = std::ranges::max(times_us);
  for (const double time_us : times_us) {
    lane.mean_busy_us += time_us / static_cast<double>(times_us.size());
  }
}

}  // namespace

const SchedulerLane& SchedulerRace::lane(Scheduler scheduler) const {
  const auto* found = std::ranges::find(kRacedSchedulers, scheduler);
  return found == kRacedSchedulers.end() ? lanes.back() : lanes[found - kRacedSchedulers.begin()];
}

void SchedulerRace::find_wrong(std::string_view what, double error_limit,
                               std::vector<std::string>& wrong) const {
  for (const Scheduler scheduler : kRacedSchedulers) {
    if (lane(scheduler).relative_error < error_limit) continue;
    wrong.push_back(fmt::format("{} on {} has a relative error of {:.1e}", name(scheduler), what,
                                lane(scheduler).relative_error));
  }
}

std::vector<std::string> SchedulerRace::headings() {
  std::vector<std::string> texts;
  for (const char* figure : {"us", "spread"}) {
    for (const Scheduler scheduler : kRacedSchedulers) {
      texts.push_back(fmt::format("{} {}", name(scheduler), figure));
    }
  }
  return texts;
}

std::vector<std::string> SchedulerRace::cells() const {
  std::vector<std::string> texts;
  texts.reserve(2 * lanes.size());
  for (const SchedulerLane& each : lanes) texts.push_back(time_text(each.latency_us));
  for (const SchedulerLane& each : lanes) {
    texts.push_back(fmt::format("{:.1f}%", 100 * each.spread()));
  }
  return texts;
}

SchedulerRace race_schedulers(RaggedTestbed& testbed, const Problem& problem, int rounds) {
  Options options = problem.options;
  options.kernel = own_kernel_of(problem);
  SchedulerRace race{testbed.route(options)};
  std::vector<Recording> recordings;
  for (const Scheduler scheduler : kRacedSchedulers) {
    options.scheduler = scheduler;
    recordings.push_back(testbed.record(options));
  }
  const std::vector<double> times_us = compare(recordings, {.rounds = rounds});
  for (std::size_t i = 0; i < kRacedSchedulers.size(); ++i) {
    options.scheduler = kRacedSchedulers[i];
    race.lanes[i] = {times_us[i], testbed.error_of(recordings[i])};
    const ProbedRecording probed = testbed.record_probed(options);
    find_busy_times(probed.records(), usable_workers(problem), race.lanes[i]);
  }
  check();
  return race;
}

Json to_json(const SchedulerRace& race) {
  Json json = {{"backend", race.route.backend},
               {"plan", describe(*race.route.plan)},
               {"tuned", race.route.tuned}};
  for (const Scheduler scheduler : kRacedSchedulers) {
    const SchedulerLane& lane = race.lane(scheduler);
    json["schedulers"][std::string(name(scheduler))] = {
        {"latency_us", lane.latency_us},       {"relative_error", lane.relative_error},
        {"least_busy_us", lane.least_busy_us}, {"mean_busy_us", lane.mean_busy_us},
        {"most_busy_us", lane.most_busy_us},   {"spread", lane.spread()}};
  }
  return json;
}

}  // namespace tilepipe::cli
