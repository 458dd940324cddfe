// `tilepipe bench` on several devices.
#include <algorithm>
#include <array>
#include <set>

#include "bench.hpp"
#include "progress.hpp"
#include "strategy_blocks.hpp"

namespace tilepipe::cli {
namespace {

/// The strategies against which `pipeline` is measured.
constexpr std::array kBaselines{"micro_batch", "tensor"};

using BuiltStrategies = std::vector<std::pair<Strategy, StrategyBlocks>>;

/// A block measures only a few token counts when it is built, which could flatter its rivals here.
Candidate best_micro_batching(const StrategyBlocks& blocks, const Harness& harness,
                              std::int64_t tokens, int& micro_batches) {
  const std::vector<int> counts = micro_batch_counts(plan_of(blocks.front(), tokens), tokens);
  std::vector<Candidate> candidates;
  std::vector<Recording> recordings;
  for (const int count : counts)
    recordings.push_back(candidates.emplace_back(blocks.record(harness, tokens, {count})).replay);
  const std::vector<double> times_us = compare(recordings, {.rounds = 3});
  const auto best = std::ranges::min_element(times_us) - times_us.begin();
  micro_batches = counts[best];
  return candidates[best];
}

Json compare_strategies(Benchmark& benchmark, const BuiltStrategies& built, const DenseData& data,
                        Harness& harness, std::int64_t tokens, const std::string& what) {
  Json json = {{"one_device", nullptr}};
  NamedCandidates candidates;
  for (const auto& [strategy, blocks] : built) {
    StrategyChoice choice = choice_at(blocks.front(), tokens);
    candidates.emplace_back(name(strategy),
                            choice.strategy == Strategy::kMicroBatch
                                ? best_micro_batching(blocks, harness, tokens, choice.micro_batches)
                                : blocks.record(harness, tokens));
    check();  // One missed deadline is enough.
    json["strategies"][candidates.back().first] = {
        {"micro_batches", choice.micro_batches},
        {"ran_as", name(choice.strategy)},
        {"fallback_reason", or_null(blocks.front().fallback_reason())}};
  }
  json["error_limit"] = candidates.front().second.description.error_limit;
  if (!data.block.device().is_cpu())
    candidates.emplace_back("cublaslt", data.baseline(harness, tokens, benchmark.problem.options));

  for (const auto& [key, result] : benchmark.compare(candidates, what)) {
    const Json figures = {{"latency_us", result.latency_us}, {"relative_error", result.error}};
    if (key == "cublaslt") {
      json["one_device"] = merged(figures, {{"choice", result.choice}});
    } else {
      json["strategies"][key].update(figures);
    }
  }
  // The share of the rival's latency that `pipeline` saves. It is negative where that is slower.
  for (const char* rival : kBaselines)
    json["pipeline_cut"][rival] = 1 - 1 / speedup(json["strategies"], "pipeline", rival);
  return json;
}

std::string worst_error(const Json& comparison) {
  double worst = 0;
  for (const Json& strategy : comparison["strategies"]) {
    const double error = strategy["relative_error"];
    if (std::isnan(error) || error > worst) worst = error;
  }
  return fmt::format("{:.1e}", worst);
}

void print_comparisons(const DeviceSet& devices, const Json& comparisons) {
  std::vector<Column> columns{{"one GPU", "one_device/latency_us"}};
  std::set<std::string> notes;
  for (const Strategy strategy : strategies_for(devices.size())) {
    const std::string key(name(strategy));
    columns.emplace_back(key, [key, &notes](const Json& comparison) {
      const Json& result = comparison["strategies"][key];
      const Json& reason = result["fallback_reason"];
      if (!reason.is_null())
        notes.insert(fmt::format("* {} did not run as asked: {}", key, reason.get<std::string>()));
      return fmt::format("{:.1f}{}", result["latency_us"].get<double>(),
                         reason.is_null() ? "" : "*");
    });
    if (strategy == Strategy::kMicroBatch)
      columns.emplace_back("chunks", "strategies/" + key + "/micro_batches");
  }
  for (const std::string rival : kBaselines)
    columns.emplace_back("cut vs " + rival, "pipeline_cut/" + rival, "{:+.1f}%", 100);
  columns.emplace_back("error", worst_error);
  fmt::print("\nOn {}:\n", describe(devices));
  print_records(comparisons, cell_columns(columns));
  for (const std::string& note : notes) fmt::print("{}\n", note);
}

Json bench_device_set(Benchmark& benchmark, const DeviceSet& devices, const Timer& timer) {
  const Problem& problem = benchmark.problem;
  Progress progress(problem.models.size() * (1 + problem.tokens.size()));
  Json comparisons = Json::array();
  for (const Model& model : problem.models) {
    progress.step(fmt::format("building {} on {} devices", model.name, devices.size()));
    const DenseData data(problem, model);
    BuiltStrategies built;
    for (const Strategy strategy : strategies_for(devices.size())) {
      const ParallelSetup setup{.devices = devices.members,
                                .strategy = strategy,
                                .max_tokens = std::ranges::max(problem.tokens),
                                .options = problem.options};
      built.emplace_back(strategy, StrategyBlocks(data.block, setup));
    }
    for (const std::int64_t tokens : problem.tokens) {
      const std::string what =
          fmt::format("{} and {} devices", describe_cell(model, tokens), devices.size());
      progress.step(what);
      Harness harness(chain_operation(data.block, tokens), timer);
      comparisons.push_back(merged(
          cell_json(model, tokens, {{"layers", problem.layers}, {"devices", to_json(devices)}}),
          compare_strategies(benchmark, built, data, harness, tokens, what)));
    }
  }
  return comparisons;
}

}  // namespace

Json bench_devices(Benchmark& benchmark) {
  const Problem& problem = benchmark.problem;
  for (const Model& model : problem.models) {
    fmt::print(
        "{}: {}, {}{}\n", model.name, describe(model.block, problem.layers), name(problem.dtype),
        model.weights.quantization ? " with " + precision_name(model.weights) + " weights" : "");
  }
  if (const std::string text = caveat(problem.device_sets.front()); !text.empty()) {
    fmt::print("{}\n", text);
  }

  const Timer timer(problem.device);
  Json all = Json::array();
  for (const DeviceSet& devices : problem.device_sets) {
    const Json comparisons = bench_device_set(benchmark, devices, timer);
    print_comparisons(devices, comparisons);
    all.insert(all.end(), comparisons.begin(), comparisons.end());
  }
  fmt::print("\nLatencies are in us. A cut is the share of a baseline's that pipeline saves.\n");
  if (!problem.device.is_cpu() && problem.has_quantized_weights())
    fmt::print("The one GPU has {} weights in every row.\n", name(problem.dtype));
  return {{"comparisons", all}};
}

}  // namespace tilepipe::cli
