#include "strategy_race.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "parallel_testbed.hpp"
#include "progress.hpp"

namespace tilepipe::cli {
namespace {

struct Entrant {
  Strategy strategy;
  ParallelTestbed testbed;
};

/// A block measures only a few token counts when it is built, which could flatter its rivals here.
Recording best_micro_batching(const ParallelTestbed& testbed, std::int64_t tokens,
                              int& micro_batches) {
  const std::vector<int> counts = micro_batch_counts(plan_of(testbed.block(), tokens), tokens);
  std::vector<Recording> recordings;
  recordings.reserve(counts.size());
  for (const int count : counts) recordings.push_back(testbed.record(tokens, {count}));
  const std::vector<double> times_us = compare(recordings, {.rounds = 3});
  const auto best = std::ranges::min_element(times_us) - times_us.begin();
  micro_batches = counts[best];
  return recordings[best];
}

void run_race(Race& race, std::vector<Entrant>& entrants, Testbed& whole, Testbed& baseline,
              const Options& options, int rounds) {
  std::vector<Recording> recordings;
  for (const auto& [strategy, testbed] : entrants) {
    const StrategyChoice choice = choice_at(testbed.block(), race.tokens);
    StrategyMeasurement& measurement = race.strategies.emplace_back(StrategyMeasurement{
        strategy, choice.strategy, testbed.block().fallback_reason(), choice.micro_batches});
    recordings.push_back(choice.strategy == Strategy::kMicroBatch
                             ? best_micro_batching(testbed, race.tokens, measurement.micro_batches)
                             : testbed.record(race.tokens));
    check();  // One missed deadline is enough: the rounds would wait for many.
  }
  if (!race.devices->device().is_cpu()) {
    const Contender best = best_of_cublaslt(baseline, options);
    race.one_device = {std::string(backend_of(best.tuned)),
                       describe(best.tuned, whole.chain().layer_count)};
    recordings.push_back(best.recording);
  }

  const std::vector<double> times_us = compare(recordings, {.rounds = rounds});
  for (std::size_t i = 0; i < entrants.size(); ++i) {
    race.strategies[i].latency_us = times_us[i];
    race.strategies[i].relative_error = entrants[i].testbed.error_of(recordings[i], whole);
  }
  if (race.one_device) {
    race.one_device->latency_us = times_us.back();
    race.one_device->relative_error = baseline.error_of(recordings.back());
    race.one_device->error_limit = baseline.error_limit();
  }
}

}  // namespace

double Race::cut_against(Strategy rival) const {
  const auto latency_us = [this](Strategy strategy) {
    return std::ranges::find(strategies, strategy, &StrategyMeasurement::strategy)->latency_us;
  };
  return 1 - latency_us(Strategy::kPipeline) / latency_us(rival);
}

std::vector<Race> run_races(const ParallelProblem& problem, int rounds) {
  const std::int64_t most_tokens = std::ranges::max(problem.tokens);
  const Timer timer(problem.device);
  Progress progress(problem.device_sets.size() * problem.models.size() *
                    (1 + problem.tokens.size()));
  std::vector<Race> races;
  for (const DeviceSet& devices : problem.device_sets) {
    for (const Model& model : problem.models) {
      progress.step(fmt::format("building {} on {} devices", model.name, devices.size()));
      const BlockSpec spec = problem.spec(model, most_tokens);
      RandomBlock data(problem.device, spec);
      std::optional<RandomBlock> wide = baseline_block(problem.device, spec);
      std::vector<Entrant> entrants;
      for (const Strategy strategy : strategies_for(devices.size())) {
        const ParallelSetup setup{.devices = devices.members,
                                  .strategy = strategy,
                                  .max_tokens = most_tokens,
                                  .options = problem.options};
        entrants.push_back({strategy, {data, timer, setup}});
      }
      for (const std::int64_t tokens : problem.tokens) {
        progress.step(describe_cell(model, tokens));
        Testbed whole(data, timer, tokens);
        std::optional<Testbed> baseline;
        if (wide) baseline.emplace(*wide, timer, tokens);
        races.push_back({&devices, model, tokens, whole.error_limit()});
        run_race(races.back(), entrants, whole, wide ? *baseline : whole, problem.options, rounds);
      }
    }
  }
  return races;
}

}  // namespace tilepipe::cli
