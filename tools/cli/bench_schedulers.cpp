// `tilepipe bench` for uneven work: the three schedulers side by side.
#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "bench.hpp"
#include "progress.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::cli {
namespace {

constexpr int kGroupCount = 32;
constexpr int kGroupSeeds = 10;
constexpr std::int64_t kGroupSide = 1024;
constexpr std::array<std::int64_t, 4> kGroupDepths{128, 512, 2048, 8192};
constexpr std::int64_t kUniformDepth = 2048;
/// The CPU back end gets sizes that are this many times smaller.
constexpr std::int64_t kCpuShrink = 16;

/// An SM is busy from a task's first operands to the end of its epilogue.
Json busy_times(const std::vector<TaskRecord>& records, int workers) {
  std::map<std::uint64_t, double> busy_us;
  for (const TaskRecord& record : records) {
    const std::uint64_t begin_ns = std::max(record.taken_ns, record.first_data_ns);
    if (record.stored_ns == 0 || record.stored_ns < begin_ns) continue;
    busy_us[record.worker] += microseconds(record.stored_ns - begin_ns);
  }
  std::vector<double> times_us(std::max<std::size_t>(busy_us.size(), workers));
  std::ranges::transform(busy_us, times_us.begin(), [](const auto& each) { return each.second; });
  const auto [least, most] = std::ranges::minmax(times_us);
  const double mean =
      std::reduce(times_us.begin(), times_us.end()) / static_cast<double>(times_us.size());
  return {{"least_busy_us", least},
          {"mean_busy_us", mean},
          {"most_busy_us", most},
          {"spread", mean > 0 ? (most - least) / mean : 0}};
}

/// The one that --scheduler asks for.
std::string chosen_scheduler(const Problem& problem) {
  const Scheduler asked = problem.options.scheduler;
  return std::string(name(asked == Scheduler::kAuto ? Scheduler::kDynamic : asked));
}

/// The times come from one interleaved run, and the busy times from one traced call each.
Json compare_schedulers(Benchmark& benchmark, Harness& harness, const std::string& what) {
  const Problem& problem = benchmark.problem;
  Options options = problem.on_own_kernel();
  const Measurement asked = harness.describe(options);
  Json json = {
      {"backend", asked.route.backend}, {"plan", asked.choice}, {"tuned", asked.route.tuned}};
  NamedCandidates candidates;
  for (const Scheduler scheduler : kNamedSchedulers) {
    options.scheduler = scheduler;
    candidates.emplace_back(name(scheduler), harness.record(options));
  }
  const NamedResults results = benchmark.compare(candidates, what);
  for (const Scheduler scheduler : kNamedSchedulers) {
    options.scheduler = scheduler;
    const auto& [key, result] = *results.find(name(scheduler));
    json["schedulers"][key] = merged(
        {{"latency_us", result.latency_us}, {"relative_error", result.error}},
        busy_times(harness.record_traced(options).second.records(), problem.usable_workers()));
  }
  check();
  json["tflops"] =
      harness.operation().flops / results.at(chosen_scheduler(problem)).latency_us / 1e6;
  return json;
}

void print_scheduler_heading(const Problem& problem) {
  if (problem.options.kernel == Kernel::kCublasLt) {
    throw InvalidArgument("--kernel is 'cublaslt', but only tilepipe's own kernel has schedulers");
  }
  fmt::print("{} on {}\n\n", name(problem.dtype), problem.describe_device());
}

/// After `columns`, each scheduler's time, and then each one's spread.
void print_schedulers(const Problem& problem, const Json& records, std::vector<Column> columns) {
  for (const Scheduler scheduler : kNamedSchedulers) {
    const std::string key(name(scheduler));
    columns.emplace_back(key + " us", "schedulers/" + key + "/latency_us");
  }
  for (const Scheduler scheduler : kNamedSchedulers) {
    const std::string key(name(scheduler));
    columns.emplace_back(key + " spread", "schedulers/" + key + "/spread", "{:.1f}%", 100);
  }
  print_records(records, columns);
  fmt::print("\nA spread is the range of the busy times of the {}s, over their mean.\n",
             problem.worker_noun());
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
Json mean_speedups(const Json& workloads) {
  Json means;
  for (const std::string rival : {"single_tile", "static"}) {
    means["speedup_over_" + rival] = geometric_mean(workloads, [&](const Json& workload) {
      return speedup(workload["schedulers"], "dynamic", rival);
    });
  }
  return means;
}

}  // namespace

Json bench_experts(Benchmark& benchmark) {
  const Problem& problem = benchmark.problem;
  print_scheduler_heading(problem);
  const std::string ours = chosen_scheduler(problem);
  Json cells = Json::array();
  problem.for_each_cell([&](const Model& model, std::int64_t tokens) {
    Harness harness(random_operation(problem.device, model.spec(tokens)));
    Json compared = compare_schedulers(benchmark, harness, describe_cell(model, tokens));
    const Measurement asked = harness.describe(problem.options);
    Json result = compared["schedulers"][ours];
    if (asked.route.backend == kGemvName) {
      const NamedCandidates alone{{"gemv", harness.record(problem.options)}};
      result = to_json(benchmark.compare(alone, describe_cell(model, tokens)).at("gemv"));
      for (const char* key : {"backend", "plan", "tuned"}) compared[key] = result[key];
      compared["tflops"] = harness.operation().flops / result["latency_us"].get<double>() / 1e6;
    }
    const Json figures = {{"used_experts", harness.operation().used_experts},
                          {"latency_us", result["latency_us"]},
                          {"relative_error", result["relative_error"]},
                          {"error_limit", asked.error_limit},
                          {"dequantizes", asked.dequantizes},
                          {"floor_us", or_null(harness.floor_us())}};
    cells.push_back(cell_json(model, tokens, merged(figures, compared)));
  });
  print_records(cells, cell_columns({{"experts used", "used_experts"},
                                     {"tilepipe us", "latency_us"},
                                     {"TFLOP/s", "tflops"},
                                     {"floor us", "floor_us"},
                                     {"error", "relative_error", kErrorFormat},
                                     {"route", describe_route},
                                     {"plan", "plan"}}));
  fmt::print("\n");
  print_schedulers(problem, cells, cell_columns({}));
  return {{"expert_cells", cells}};
}

Json bench_groups(Benchmark& benchmark) {
  const Problem& problem = benchmark.problem;
  print_scheduler_heading(problem);
  Json workloads = Json::array();
  Progress progress(kGroupSeeds + 1);
  const auto add_workload = [&](const std::string& what, std::optional<int> seed) {
    progress.step(what);
    const std::vector<ChainShape> shapes = draw_groups(problem.device, seed);
    Harness harness(random_groups(problem.device, problem.dtype, shapes));
    Json sizes = {{"name", what}, {"m", shapes[0].tokens}, {"n", shapes[0].layers()[0].outputs}};
    for (const ChainShape& shape : shapes) sizes["k"].push_back(shape.layers()[0].inputs);
    workloads.push_back(merged(sizes, compare_schedulers(benchmark, harness, what)));
  };
  for (int seed = 0; seed < kGroupSeeds; ++seed) add_workload(fmt::format("seed {}", seed), seed);
  Json speedups = {{"uneven", mean_speedups(workloads)}};
  add_workload("uniform", std::nullopt);
  speedups["uniform"] = mean_speedups(Json::array({workloads.back()}));
  progress.clear();
  print_schedulers(problem, workloads, {{"workload", "name"}, {"TFLOP/s", "tflops"}});

  Json rows = Json::array();
  for (const char* kind : {"uneven", "uniform"})
    rows.push_back(merged(speedups[kind], {{"name", kind}}));
  fmt::print("\nGeometric means. A speed-up above 1 favours dynamic.\n");
  print_records(rows, {{"workload", "name"},
                       {"vs single_tile", "speedup_over_single_tile", kRatioFormat},
                       {"vs static", "speedup_over_static", kRatioFormat}});
  return {{"workloads", workloads}, {"speedups", speedups}};
}

}  // namespace tilepipe::cli
