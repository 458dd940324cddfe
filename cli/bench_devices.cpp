#include "bench_devices.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "bench_figures.hpp"
#include "strategy_race.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::cli {
namespace {

constexpr std::array kBaselines{Strategy::kMicroBatch, Strategy::kTensor};

Table race_table(const DeviceSet& devices) {
  std::vector<std::string> headings{"model", "weights", "tokens", "one GPU"};
  for (const Strategy strategy : strategies_for(devices.size())) {
    headings.emplace_back(name(strategy));
    if (strategy == Strategy::kMicroBatch) headings.emplace_back("chunks");
  }
  for (const Strategy rival : kBaselines) headings.push_back(fmt::format("cut vs {}", name(rival)));
  headings.emplace_back("error");
  return Table(headings);
}

std::vector<std::string> race_row(const Race& race) {
  std::vector<std::string> row{race.model.name, precision_name(race.model.weights),
                               std::to_string(race.tokens),
                               race.one_device ? time_text(race.one_device->latency_us) : "-"};
  double worst_error = 0;
  for (const StrategyMeasurement& each : race.strategies) {
    row.push_back(time_text(each.latency_us) + (each.fallback_reason.empty() ? "" : "*"));
    if (each.strategy == Strategy::kMicroBatch) row.push_back(std::to_string(each.micro_batches));
    if (std::isnan(each.relative_error) || each.relative_error > worst_error) {
      worst_error = each.relative_error;
    }
  }
  for (const Strategy rival : kBaselines) {
    row.push_back(fmt::format("{:+.1f}%", 100 * race.cut_against(rival)));
  }
  row.push_back(fmt::format("{:.1e}", worst_error));
  return row;
}

void print_races(const DeviceSet& devices, const std::vector<Race>& races) {
  Table table = race_table(devices);
  std::set<std::string> notes;
  for (const Race& race : races) {
    if (race.devices != &devices) continue;
    table.add_row(race_row(race));
    for (const StrategyMeasurement& each : race.strategies) {
      if (each.fallback_reason.empty()) continue;
      notes.insert(
          fmt::format("* {} did not run as asked: {}", name(each.strategy), each.fallback_reason));
    }
  }
  fmt::print("\nOn {}:\n", describe(devices));
  table.print();
  for (const std::string& note : notes) fmt::print("{}\n", note);
}

Json race_json(const Race& race, int layers) {
  Json json = to_json(race.model);
  json.update({{"layers", layers},
               {"tokens", race.tokens},
               {"devices", to_json(*race.devices)},
               {"error_limit", race.error_limit},
               {"one_device", nullptr}});
  if (race.one_device) {
    json["one_device"] = {{"latency_us", race.one_device->latency_us},
                          {"relative_error", race.one_device->relative_error},
                          {"choice", race.one_device->choice}};
  }
  for (const StrategyMeasurement& each : race.strategies) {
    json["strategies"][std::string(name(each.strategy))] = {
        {"latency_us", each.latency_us},
        {"relative_error", each.relative_error},
        {"micro_batches", each.micro_batches},
        {"ran_as", name(each.ran_as)},
        {"fallback_reason", or_null(each.fallback_reason)}};
  }
  for (const Strategy rival : kBaselines) {
    json["pipeline_cut"][std::string(name(rival))] = race.cut_against(rival);
  }
  return json;
}

std::vector<std::string> find_wrong_races(const std::vector<Race>& races) {
  std::vector<std::string> wrong;
  for (const Race& race : races) {
    const auto judge = [&](std::string_view column, double error, double limit) {
      if (error < limit) return;
      wrong.push_back(fmt::format("{} on {} and {} devices has a relative error of {:.1e}", column,
                                  describe_cell(race.model, race.tokens), race.devices->size(),
                                  error));
    };
    if (race.one_device)
      judge("cuBLASLt", race.one_device->relative_error, race.one_device->error_limit);
    for (const auto& each : race.strategies)
      judge(name(each.strategy), each.relative_error, race.error_limit);
  }
  return wrong;
}

}  // namespace

void bench_devices(const ParallelProblem& problem, int rounds, JsonReport& report) {
  report.open();
  for (const Model& model : problem.models) {
    fmt::print(
        "{}: {}, {}{}\n", model.name, problem.describe_block(model), name(problem.dtype),
        model.weights.quantization ? " with " + precision_name(model.weights) + " weights" : "");
  }
  if (const std::string text = caveat(problem.device_sets.front()); !text.empty()) {
    fmt::print("{}\n", text);
  }
  std::fflush(stdout);

  const std::vector<Race> races = run_races(problem, rounds);
  for (const DeviceSet& devices : problem.device_sets) print_races(devices, races);
  fmt::print("\nLatencies are in us. A cut is the share of a baseline's that pipeline saves.\n");
  if (std::ranges::any_of(races, [](const Race& race) {
        return race.one_device && race.model.weights.quantization;
      }))
    fmt::print("The one GPU has {} weights in every row.\n", name(problem.dtype));

  Json comparisons = Json::array();
  for (const Race& race : races) comparisons.push_back(race_json(race, problem.layers));
  const std::vector<std::string> wrong = find_wrong_races(races);
  report.write("bench", problem.device,
               {{"dtype", name(problem.dtype)},
                {"rounds", rounds},
                {"comparisons", comparisons},
                {"wrong", wrong}});
  if (!wrong.empty()) throw DeviceError(fmt::format("wrong results: {}", fmt::join(wrong, "; ")));
}

}  // namespace tilepipe::cli
