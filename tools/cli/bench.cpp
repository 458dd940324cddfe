// `tilepipe bench`: tilepipe beside cuBLASLt, one launch per GEMM, and the hardware's floor.
#include "bench.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <memory>

#include "measure/tune.hpp"
#include "plan/machine.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct BenchFlags {
  ProblemFlags problem;
  Outputs outputs;
  int rounds = Effort{}.rounds;
  bool grouped = false;
};

struct TokenRange {
  std::string_view name;
  std::int64_t fewest;
  std::int64_t most;
};

constexpr std::array<TokenRange, 3> kTokenRanges{{
    {"up to 128", 1, 128},
    {"129 to 1024", 129, 1024},
    {"over 1024", 1025, std::numeric_limits<std::int64_t>::max()},
}};

/// Several devices get the paper's problem. The GPU's sizes would take the CPU back end hours.
void adapt_defaults(Problem& problem) {
  const bool is_parallel = !problem.device_sets.empty();
  if (is_parallel && problem.device.is_cpu()) {
    problem.models = {{"256x256", {256, 256, Activation::kIdentity}}};
    problem.tokens = {128, 512};
  } else if (is_parallel) {
    problem.models = {*find_preset("paper")};
    problem.tokens = {1024, 4096, 16384};
  } else if (problem.device.is_cpu()) {
    problem.models = {*find_preset("gpt2"), *find_preset("smollm2-135m")};
    problem.tokens = {1, 16, 128};
  }
}

/// `baseline` runs only on a GPU.
Json measure_dense_cell(Benchmark& benchmark, const Model& model, Harness& harness,
                        std::int64_t tokens, const std::function<Candidate()>& baseline) {
  const Options& options = benchmark.problem.options;
  Options unpipelined = options;
  unpipelined.pipelined = false;
  NamedCandidates candidates;
  if (!benchmark.problem.device.is_cpu()) candidates.emplace_back("cublaslt", baseline());
  candidates.emplace_back("unpipelined", harness.record(unpipelined));
  candidates.emplace_back("tilepipe", harness.record(options));

  Json cell =
      cell_json(model, tokens, {{"floor_us", or_null(harness.floor_us())}, {"cublaslt", nullptr}});
  for (const auto& [name, result] : benchmark.compare(candidates, describe_cell(model, tokens)))
    cell[name] = merged(to_json(result), {{"choice", result.choice}});
  return cell;
}

/// The baseline is the same call on cuBLASLt's first choices, with 16-bit weights.
Json measure_span_cell(Benchmark& benchmark, const Model& model, const Timer& timer,
                       std::int64_t tokens) {
  const Device device = benchmark.problem.device;
  const BlockSpec spec = model.spec(tokens);
  Harness harness(random_operation(device, spec), timer);
  return measure_dense_cell(benchmark, model, harness, tokens, [&] {
    return Harness(random_operation(device, quantized(spec, std::nullopt)), timer)
        .record({.kernel = Kernel::kCublasLt});
  });
}

/// Null without a baseline.
Json over_cublaslt(const Json& cell) {
  return cell["cublaslt"].is_null() ? Json() : Json(speedup(cell, "tilepipe", "cublaslt"));
}

/// Geometric means over the cells of one precision in one range of token counts.
Json summarise(const Json& cells, const Json& precision, const TokenRange& range) {
  Json inside = Json::array();
  std::copy_if(cells.begin(), cells.end(), std::back_inserter(inside), [&](const Json& cell) {
    return cell["precision"] == precision && range.fewest <= cell["tokens"] &&
           cell["tokens"] <= range.most;
  });
  if (inside.empty()) return {};
  const auto over_unpipelined = [](const Json& cell) {
    return speedup(cell, "tilepipe", "unpipelined");
  };
  Json summary = {{"precision", precision},
                  {"tokens", range.name},
                  {"cells", inside.size()},
                  {"speedup_over_cublaslt", nullptr},
                  {"worst_over_cublaslt", nullptr},
                  {"speedup_over_unpipelined", geometric_mean(inside, over_unpipelined)},
                  {"times_floor", nullptr}};
  if (inside[0]["cublaslt"].is_null()) return summary;
  std::vector<double> speedups(inside.size());
  std::transform(inside.begin(), inside.end(), speedups.begin(), over_cublaslt);
  summary["speedup_over_cublaslt"] = geometric_mean(speedups, [](double each) { return each; });
  summary["worst_over_cublaslt"] = std::ranges::min(speedups);
  summary["times_floor"] = geometric_mean(inside, [](const Json& cell) {
    return cell["tilepipe"]["latency_us"].get<double>() / cell["floor_us"].get<double>();
  });
  return summary;
}

/// Returns the figures behind the floor, which belong to the closest known GPU.
Json print_dense_heading(const Problem& problem) {
  fmt::print("{} on {}\n", name(problem.dtype), problem.describe_device());
  if (problem.device.is_cpu()) {
    fmt::print("This times the CPU back end, which is built for correctness.\n\n");
    return {};
  }
  const Machine& machine = machine_for(gpu::properties(problem.device.gpu).name);
  fmt::print("The floor is that of the {}.\n", machine.name);
  if (problem.has_quantized_weights())
    fmt::print("cuBLASLt has {} weights in every row.\n", name(problem.dtype));
  fmt::print("\n");
  return {{"name", machine.name},
          {"dram_gb_per_s", machine.dram_gb_per_s},
          {"peak_tflops", machine.peak_tflops}};
}

Json bench_dense(Benchmark& benchmark) {
  const Problem& problem = benchmark.problem;
  for (const Model& model : problem.models) require_dense(model, "a table with dense models");
  const Json machine = print_dense_heading(problem);

  const Timer timer(problem.device);
  const Model* current = nullptr;
  std::optional<DenseData> data;
  Json cells = Json::array();
  problem.for_each_cell([&](const Model& model, std::int64_t tokens) {
    if (model.span) return cells.push_back(measure_span_cell(benchmark, model, timer, tokens));
    if (std::exchange(current, &model) != &model) data.emplace(problem, model);
    Harness harness(chain_operation(data->block, tokens), timer);
    cells.push_back(measure_dense_cell(benchmark, model, harness, tokens, [&] {
      return data->baseline(harness, tokens, problem.options);
    }));
  });
  const auto versus = [](const Json& cell) {
    return cell["cublaslt"].is_null() ? "-"
                                      : fmt::format("{:.3f}", over_cublaslt(cell).get<double>());
  };
  print_records(
      cells,
      cell_columns({{"cuBLASLt us", "cublaslt/latency_us"},
                    {"unpipelined us", "unpipelined/latency_us"},
                    {"tilepipe us", "tilepipe/latency_us"},
                    {"floor us", "floor_us"},
                    {"vs cuBLASLt", versus},
                    {"error", "tilepipe/relative_error", kErrorFormat},
                    {"route", [](const Json& cell) { return describe_route(cell["tilepipe"]); }},
                    {"plan", "tilepipe/choice"}}));

  Json summaries = Json::array();
  for (const Json& precision : distinct(cells, "precision")) {
    for (const TokenRange& range : kTokenRanges) {
      if (const Json summary = summarise(cells, precision, range); !summary.is_null())
        summaries.push_back(summary);
    }
  }
  fmt::print("\nGeometric means. A speed-up above 1 favours tilepipe.\n");
  print_records(summaries, {{"weights", "precision"},
                            {"tokens", "tokens"},
                            {"cells", "cells"},
                            {"vs cuBLASLt", "speedup_over_cublaslt", kRatioFormat},
                            {"worst cell", "worst_over_cublaslt", kRatioFormat},
                            {"vs unpipelined", "speedup_over_unpipelined", kRatioFormat},
                            {"times the floor", "times_floor", kRatioFormat}});
  return {{"machine", machine}, {"cells", cells}, {"summary", summaries}};
}

void bench(const BenchFlags& flags) {
  Benchmark benchmark{flags.problem.resolve(), flags.rounds};
  const Problem& problem = benchmark.problem;
  if (std::ranges::min(problem.tokens) == 0) {
    throw InvalidArgument("--tokens has a 0, but there must be at least one token to time");
  }
  auto* comparison = bench_dense;
  if (std::ranges::all_of(problem.models, &Model::has_experts)) comparison = bench_experts;
  if (flags.grouped) comparison = bench_groups;
  if (!problem.device_sets.empty()) comparison = bench_devices;

  Json fields = {{"dtype", name(problem.dtype)}, {"rounds", flags.rounds}};
  fields.update(comparison(benchmark));
  fields["wrong"] = benchmark.wrong;
  flags.outputs.write_report(problem.device, fields);
  if (!benchmark.wrong.empty())
    throw WrongResult(fmt::format("wrong results: {}", fmt::join(benchmark.wrong, "; ")));
}

}  // namespace

NamedResults Benchmark::compare(const NamedCandidates& candidates, const std::string& what) {
  std::vector<Candidate> unnamed;
  for (const auto& [name, candidate] : candidates) unnamed.push_back(candidate);
  NamedResults results;
  for (const Measurement& result : measure(unnamed, {.rounds = rounds})) {
    const std::string& name = candidates[results.size()].first;
    results[name] = result;
    if (!result.passed())
      wrong.push_back(
          fmt::format("{} on {} has a relative error of {:.1e}", name, what, result.error));
  }
  return results;
}

DenseData::DenseData(const Problem& problem, const Model& model)
    : block(problem.device, model.spec(std::ranges::max(problem.tokens), problem.layers)) {
  if (!model.weights.quantization || problem.device.is_cpu()) return;
  const BlockSpec spec = model.spec(std::ranges::max(problem.tokens), problem.layers);
  unquantized_.emplace(problem.device, quantized(spec, std::nullopt));
}

Candidate DenseData::baseline(Harness& harness, std::int64_t tokens, const Options& options) const {
  const int layers = block.chain(0, tokens).layer_count;
  if (!unquantized_) return fastest_cublaslt(harness, options, layers);
  Harness twin(chain_operation(*unquantized_, tokens), harness.timer());
  return fastest_cublaslt(twin, options, layers);
}

void add_bench(CLI::App& app) {
  CLI::App* verb =
      app.add_subcommand("bench", "Time blocks beside cuBLASLt and the hardware floor");
  const auto flags = std::make_shared<BenchFlags>();
  flags->problem.add_to(*verb, {.models = {"paper", "llama3.2-1b", "llama3-8b", "llama3-70b-tp8",
                                           "qwen2.5-7b", "wan2.2-5b"},
                                .tokens = {1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384},
                                .lists = true,
                                .parallel = true,
                                .adapt = adapt_defaults});
  verb->add_option("--rounds", flags->rounds, "Interleaved rounds whose median is reported")
      ->check(integer_from(1, 1000))
      ->capture_default_str();
  verb->add_flag("--grouped", flags->grouped, "Compare the schedulers on uneven grouped GEMMs")
      ->excludes("--model", "--hidden", "--tokens", "--precision", "--span", "--devices",
                 "--partitions");
  flags->outputs.run(*verb, [flags] { bench(*flags); });
}

}  // namespace tilepipe::cli
