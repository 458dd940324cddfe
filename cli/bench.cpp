// `tilepipe bench`: tilepipe beside cuBLASLt, one launch per GEMM, and the hardware's floor.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>

#include "bench_devices.hpp"
#include "bench_experts.hpp"
#include "bench_figures.hpp"
#include "bench_suite.hpp"
#include "cuda/gpu.hpp"
#include "flag_checks.hpp"
#include "plan/machine.hpp"
#include "presets.hpp"
#include "report.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"
#include "trial.hpp"
#include "tune/timing.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct BenchFlags {
  ProblemFlags problem;
  ParallelFlags parallel;
  JsonReport report;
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

/// Geometric means over the cells of one precision in one range of token counts. Above 1, a
/// speed-up favours us.
struct Summary {
  WeightFormat weights;
  TokenRange range;
  int cells = 0;
  double speedup_over_unpipelined = 0;
  std::optional<double> speedup_over_cublaslt = std::nullopt;
  std::optional<double> worst_over_cublaslt = std::nullopt;
  std::optional<double> times_floor = std::nullopt;
};

/// The GPU's suite would take the CPU back end hours.
void shrink_defaults_for_cpu(const CLI::App& verb, Problem& problem) {
  if (verb.count("--tokens") == 0) problem.tokens = {1, 16, 128};
  if (verb.count("--model") + verb.count("--hidden") > 0) return;
  const auto preset = [](const char* name) { return Model{name, find_preset(name)->block}; };
  problem.set_models({preset("gpt2"), preset("smollm2-135m")});
}

double speedup(const Cell& cell, const Measurement& rival) {
  return rival.latency_us / cell.tilepipe.latency_us;
}

void summarise(const std::vector<Cell>& cells, const WeightFormat& weights,
               std::vector<Summary>& summaries) {
  for (const TokenRange& range : kTokenRanges) {
    std::vector<Cell> inside;
    std::ranges::copy_if(cells, std::back_inserter(inside), [&](const Cell& cell) {
      return cell.model.weights == weights && range.fewest <= cell.tokens &&
             cell.tokens <= range.most;
    });
    if (inside.empty()) continue;
    const auto mean = [&inside](auto ratio) {
      double log_sum = 0;
      for (const Cell& cell : inside) log_sum += std::log(ratio(cell));
      return std::exp(log_sum / static_cast<double>(inside.size()));
    };
    Summary summary{weights, range, static_cast<int>(inside.size()),
                    mean([](const Cell& cell) { return speedup(cell, cell.unpipelined); })};
    if (inside.front().cublaslt) {
      const auto over_cublaslt = [](const Cell& cell) { return speedup(cell, *cell.cublaslt); };
      summary.speedup_over_cublaslt = mean(over_cublaslt);
      summary.worst_over_cublaslt = over_cublaslt(std::ranges::min(inside, {}, over_cublaslt));
      summary.times_floor =
          mean([](const Cell& cell) { return cell.tilepipe.latency_us / *cell.floor_us; });
    }
    summaries.push_back(summary);
  }
}

std::vector<Summary> summarise(const std::vector<Cell>& cells) {
  std::vector<Summary> summaries;
  for (const Cell& cell : cells) {
    if (std::ranges::count(summaries, cell.model.weights, &Summary::weights) == 0)
      summarise(cells, cell.model.weights, summaries);
  }
  return summaries;
}

void print_cells(const std::vector<Cell>& cells) {
  Table table({"model", "weights", "tokens", "cuBLASLt us", "unpipelined us", "tilepipe us",
               "floor us", "vs cuBLASLt", "error", "route", "plan"});
  for (const Cell& cell : cells) {
    const Measurement& ours = cell.tilepipe;
    table.add_row({cell.model.name, precision_name(cell.model.weights), std::to_string(cell.tokens),
                   cell.cublaslt ? time_text(cell.cublaslt->latency_us) : "-",
                   time_text(cell.unpipelined.latency_us), time_text(ours.latency_us),
                   time_text(cell.floor_us),
                   cell.cublaslt ? ratio_text(speedup(cell, *cell.cublaslt)) : "-",
                   fmt::format("{:.1e}", ours.relative_error),
                   describe_backend(ours.backend, ours.tuned, ours.dequantizes), ours.choice});
  }
  table.print();
}

void print_summaries(const std::vector<Summary>& summaries) {
  fmt::print("\nGeometric means. A speed-up above 1 favours tilepipe.\n");
  Table table({"weights", "tokens", "cells", "vs cuBLASLt", "worst cell", "vs unpipelined",
               "times the floor"});
  for (const Summary& summary : summaries) {
    table.add_row({precision_name(summary.weights), std::string(summary.range.name),
                   std::to_string(summary.cells), ratio_text(summary.speedup_over_cublaslt),
                   ratio_text(summary.worst_over_cublaslt),
                   ratio_text(summary.speedup_over_unpipelined), ratio_text(summary.times_floor)});
  }
  table.print();
}

Json json_of(const Measurement& measurement) {
  return {{"latency_us", measurement.latency_us},
          {"relative_error", measurement.relative_error},
          {"error_limit", measurement.error_limit},
          {"backend", measurement.backend},
          {"dequantizes", measurement.dequantizes},
          {"tuned", measurement.tuned},
          {"choice", measurement.choice},
          {"plan", measurement.plan ? Json(describe(*measurement.plan)) : Json()}};
}

Json json_of(const Cell& cell) {
  Json json = to_json(cell.model);
  json.update({{"tokens", cell.tokens},
               {"floor_us", or_null(cell.floor_us)},
               {"cublaslt", cell.cublaslt ? json_of(*cell.cublaslt) : Json()},
               {"unpipelined", json_of(cell.unpipelined)},
               {"tilepipe", json_of(cell.tilepipe)}});
  return json;
}

Json json_of(const Summary& summary) {
  return {{"precision", precision_name(summary.weights)},
          {"tokens", summary.range.name},
          {"cells", summary.cells},
          {"speedup_over_cublaslt", or_null(summary.speedup_over_cublaslt)},
          {"worst_over_cublaslt", or_null(summary.worst_over_cublaslt)},
          {"speedup_over_unpipelined", summary.speedup_over_unpipelined},
          {"times_floor", or_null(summary.times_floor)}};
}

template <typename Item>
Json json_list(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

/// The figures behind the floor, which belong to the closest known GPU.
Json floor_basis(Device device) {
  if (device.is_cpu()) return {};
  const gpu::Properties& card = gpu::properties(device.gpu);
  const Machine machine = machine_for(card.name, card.sms);
  return {{"name", machine.name},
          {"dram_gb_per_s", machine.dram_gb_per_s},
          {"peak_tflops", machine.peak_tflops}};
}

std::vector<std::string> find_wrong_results(const std::vector<Cell>& cells) {
  std::vector<std::string> wrong;
  for (const Cell& cell : cells) {
    const auto check = [&](std::string_view column, const Measurement& measurement) {
      if (measurement.relative_error < measurement.error_limit) return;
      wrong.push_back(fmt::format("{} on {} has a relative error of {:.1e}", column,
                                  describe_cell(cell.model, cell.tokens),
                                  measurement.relative_error));
    };
    if (cell.cublaslt) check("cuBLASLt", *cell.cublaslt);
    check("unpipelined", cell.unpipelined);
    check("tilepipe", cell.tilepipe);
  }
  return wrong;
}

void bench(const CLI::App& verb, BenchFlags& flags) {
  Problem problem = flags.problem.resolve();
  if (std::ranges::min(problem.tokens) == 0) {
    throw InvalidArgument("--tokens has a 0, but there must be at least one token to time");
  }
  if (const auto parallel = flags.parallel.resolve(verb, problem)) {
    return bench_devices(*parallel, flags.rounds, flags.report);
  }
  if (flags.grouped) return bench_groups(problem, flags.rounds, flags.report);
  if (problem.device.is_cpu()) shrink_defaults_for_cpu(verb, problem);
  if (std::ranges::all_of(problem.models, &Model::has_experts)) {
    return bench_experts(problem, flags.rounds, flags.report);
  }
  for (const Model& model : problem.models) require_dense(model, "a table with dense models");
  flags.report.open();
  const Json machine = floor_basis(problem.device);
  fmt::print("{} on {}\n{}\n", name(problem.dtype), describe_device(problem),
             machine.is_null()
                 ? "This times the CPU back end, which is built for correctness."
                 : "The floor is that of the " + machine["name"].get<std::string>() + ".");
  const auto is_quantized = [](const Model& model) {
    return model.weights.quantization.has_value();
  };
  if (!machine.is_null() && std::ranges::any_of(problem.models, is_quantized))
    fmt::print("cuBLASLt has {} weights in every row.\n", name(problem.dtype));
  fmt::print("\n");
  std::fflush(stdout);

  const std::vector<Cell> cells = measure_suite(problem, flags.rounds);
  const std::vector<Summary> summaries = summarise(cells);
  const std::vector<std::string> wrong = find_wrong_results(cells);
  print_cells(cells);
  print_summaries(summaries);
  flags.report.write("bench", problem.device,
                     {{"dtype", name(problem.dtype)},
                      {"rounds", flags.rounds},
                      {"machine", machine},
                      {"cells", json_list(cells)},
                      {"summary", json_list(summaries)},
                      {"wrong", wrong}});
  if (!wrong.empty()) throw DeviceError(fmt::format("wrong results: {}", fmt::join(wrong, "; ")));
}

}  // namespace

void add_bench(CLI::App& app) {
  CLI::App* verb =
      app.add_subcommand("bench", "Time blocks beside cuBLASLt and the hardware floor");
  const auto flags = std::make_shared<BenchFlags>();
  flags->problem.add_to(*verb, {.models = {"paper", "llama3.2-1b", "llama3-8b", "llama3-70b-tp8",
                                           "qwen2.5-7b", "wan2.2-5b"},
                                .tokens = {1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384},
                                .lists = true});
  flags->parallel.add_to(*verb, /*lists=*/true);
  verb->add_option("--rounds", flags->rounds, "Interleaved rounds whose median is reported")
      ->check(integer_from(1, 1000))
      ->capture_default_str();
  verb->add_flag("--grouped", flags->grouped, "Compare the schedulers on uneven grouped GEMMs")
      ->excludes("--model", "--hidden", "--tokens", "--precision", "--devices", "--partitions");
  flags->report.add_to(*verb);
  verb->callback([verb, flags] { bench(*verb, *flags); });
}

}  // namespace tilepipe::cli
