#include "bench_experts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "bench_figures.hpp"
#include "cuda/gpu.hpp"
#include "expert_problem.hpp"
#include "plan/machine.hpp"
#include "progress.hpp"
#include "scheduler_race.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"
#include "trial.hpp"

namespace tilepipe::cli {
namespace {

constexpr int kGroupCount = 32;
constexpr int kGroupSeeds = 10;
constexpr std::int64_t kGroupSide = 1024;
constexpr std::array<std::int64_t, 4> kGroupDepths{128, 512, 2048, 8192};
constexpr std::int64_t kUniformDepth = 2048;
/// The CPU back end gets sizes that are this many times smaller.
constexpr std::int64_t kCpuShrink = 16;

using Texts = std::vector<std::string>;

Texts joined(Texts first, const Texts& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void start_racing(const Problem& problem, JsonReport& report) {
  if (problem.options.kernel == Kernel::kCublasLt) {
    throw InvalidArgument("--kernel is 'cublaslt', but only tilepipe's own kernel has schedulers");
  }
  report.open();
  fmt::print("{} on {}\n\n", name(problem.dtype), describe_device(problem));
  std::fflush(stdout);
}

void finish_racing(const Problem& problem, int rounds, JsonReport& report, const Json& fields,
                   const Texts& wrong) {
  fmt::print("\nA spread is the range of the busy times of the {}, over their mean.\n",
             problem.device.is_cpu() ? "threads" : "SMs");
  Json all = {{"dtype", name(problem.dtype)}, {"rounds", rounds}, {"wrong", wrong}};
  all.update(fields);
  report.write("bench", problem.device, all);
  if (!wrong.empty()) throw DeviceError(fmt::format("wrong results: {}", fmt::join(wrong, "; ")));
}

std::optional<double> expert_floor_us(Device device, const ExpertShape& shape, int used_experts) {
  if (device.is_cpu()) return std::nullopt;
  const gpu::Properties& card = gpu::properties(device.gpu);
  const Machine machine = machine_for(card.name, card.sms);
  ChainShape only_weights = shape.chain;
  only_weights.tokens = 0;
  const double bytes = fewest_bytes(shape.chain) + (used_experts - 1) * fewest_bytes(only_weights);
  return std::max(
      bytes / (machine.dram_gb_per_s * 1e3),
      shape.top_k * flops(shape.chain) / (peak_tflops(machine, shape.chain.precision()) * 1e6));
}

/// Without a seed, all are alike.
std::vector<ChainShape> draw_groups(Device device, std::optional<int> seed) {
  const std::int64_t shrink = device.is_cpu() ? kCpuShrink : 1;
  std::mt19937 engine(seed.value_or(0));
  std::vector<ChainShape> shapes(kGroupCount);
  for (ChainShape& shape : shapes) {
    const std::int64_t depth = seed ? kGroupDepths[engine() % kGroupDepths.size()] : kUniformDepth;
    shape = {kGroupSide / shrink, 1, {LayerShape{depth / shrink, kGroupSide / shrink}}};
  }
  return shapes;
}

/// Geometric means of each scheduler's time over the dynamic one's.
Json summarise_races(std::string_view workload, std::span<const SchedulerRace> races,
                     Table& table) {
  Json summary;
  Texts row{std::string(workload)};
  for (const Scheduler rival : {Scheduler::kSingleTile, Scheduler::kStatic}) {
    double log_sum = 0;
    for (const SchedulerRace& race : races) {
      log_sum += std::log(race.lane(rival).latency_us / race.lane(Scheduler::kDynamic).latency_us);
    }
    const double mean = std::exp(log_sum / static_cast<double>(races.size()));
    summary[fmt::format("speedup_over_{}", name(rival))] = mean;
    row.push_back(ratio_text(mean));
  }
  table.add_row(row);
  return summary;
}

}  // namespace

void bench_experts(const Problem& problem, int rounds, JsonReport& report) {
  start_racing(problem, report);
  Table times({"model", "weights", "tokens", "experts used", "tilepipe us", "TFLOP/s", "floor us",
               "error", "route", "plan"});
  Table races(joined({"model", "weights", "tokens"}, SchedulerRace::headings()));
  Json cells = Json::array();
  Texts wrong;
  Progress progress(problem.models.size() * problem.tokens.size());
  for (const Model& model : problem.models) {
    for (const std::int64_t tokens : problem.tokens) {
      const std::string what = describe_cell(model, tokens);
      progress.step(what);
      const ExpertSpec spec = expert_spec_of(model, problem.dtype, tokens);
      ExpertTestbed testbed(random_experts(problem.device, spec), problem.options);
      const SchedulerRace race = race_schedulers(testbed, problem, rounds);
      const ExpertShape& shape = spec.shape;
      race.find_wrong(what, testbed.error_limit(), wrong);

      const std::vector<std::int32_t>& ids = testbed.routing().ids;
      const auto used = static_cast<int>(std::set(ids.begin(), ids.end()).size());
      const SchedulerLane& ours = race.lane(problem.options.scheduler);
      const double tflops = shape.top_k * flops(shape.chain) / ours.latency_us / 1e6;
      const std::optional<double> floor = expert_floor_us(problem.device, shape, used);
      const Texts names{model.name, precision_name(model.weights), std::to_string(tokens)};
      times.add_row(joined(
          names, {std::to_string(used), time_text(ours.latency_us), fmt::format("{:.1f}", tflops),
                  time_text(floor), fmt::format("{:.1e}", ours.relative_error),
                  describe_backend(race.route.backend, race.route.tuned, testbed.dequantizes()),
                  describe(*race.route.plan)}));
      races.add_row(joined(names, race.cells()));
      Json cell = to_json(model);
      cell.update({{"tokens", tokens},
                   {"used_experts", used},
                   {"latency_us", ours.latency_us},
                   {"tflops", tflops},
                   {"error_limit", testbed.error_limit()},
                   {"dequantizes", testbed.dequantizes()},
                   {"floor_us", or_null(floor)}});
      cell.update(to_json(race));
      cells.push_back(cell);
    }
  }
  progress.clear();
  times.print();
  fmt::print("\n");
  races.print();
  finish_racing(problem, rounds, report, {{"expert_cells", cells}}, wrong);
}

void bench_groups(const Problem& problem, int rounds, JsonReport& report) {
  start_racing(problem, report);
  Table table(joined({"workload", "TFLOP/s"}, SchedulerRace::headings()));
  std::vector<SchedulerRace> races;
  Json workloads = Json::array();
  Texts wrong;
  Progress progress(kGroupSeeds + 1);
  for (int index = 0; index <= kGroupSeeds; ++index) {
    const std::optional<int> seed = index < kGroupSeeds ? std::optional(index) : std::nullopt;
    const std::string what = seed ? fmt::format("seed {}", *seed) : "uniform";
    progress.step(what);
    const std::vector<ChainShape> shapes = draw_groups(problem.device, seed);
    GroupTestbed testbed(problem.device, problem.dtype, shapes);
    const SchedulerRace& race = races.emplace_back(race_schedulers(testbed, problem, rounds));
    race.find_wrong(what, error_limit(shapes.front()), wrong);

    Json workload = {{"name", what}, {"m", shapes[0].tokens}, {"n", shapes[0].layers()[0].outputs}};
    double tflops = 0;
    for (const ChainShape& shape : shapes) {
      workload["k"].push_back(shape.layers()[0].inputs);
      tflops += flops(shape) / race.lane(problem.options.scheduler).latency_us / 1e6;
    }
    workload["tflops"] = tflops;
    workload.update(to_json(race));
    workloads.push_back(workload);
    table.add_row(joined({what, fmt::format("{:.1f}", tflops)}, race.cells()));
  }
  progress.clear();
  table.print();

  Table means({"workload", "vs single_tile", "vs static"});
  Json summary;
  summary["uneven"] = summarise_races("uneven", std::span(races).first(kGroupSeeds), means);
  summary["uniform"] = summarise_races("uniform", std::span(races).last(1), means);
  fmt::print("\nGeometric means. A speed-up above 1 favours dynamic.\n");
  means.print();
  finish_racing(problem, rounds, report, {{"workloads", workloads}, {"speedups", summary}}, wrong);
}

}  // namespace tilepipe::cli
