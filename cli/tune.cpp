// `tilepipe tune`: finds the fastest way to run each problem, and saves it for later calls.
#include "api/tune.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "bench_figures.hpp"
#include "bench_suite.hpp"
#include "expert_problem.hpp"
#include "flag_checks.hpp"
#include "progress.hpp"
#include "report.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"
#include "tune/cache.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct TuneFlags {
  ProblemFlags problem;
  JsonReport report;
  double budget_s = kDefaultTuneBudgetS;
  bool transposed = false;
};

struct TunedCell {
  Model model;
  std::int64_t tokens;
  TuneReport report;
};

TuneReport tune_cell(const Problem& problem, const TuneFlags& flags, const Model& model,
                     std::int64_t tokens) {
  const auto lay_out = [&](ChainShape& shape) {
    for (int i = 0; i < shape.layer_count; ++i)
      shape.layer_storage[i].transposed = flags.transposed;
  };
  const Execution execution{.device = problem.device, .options = problem.options};
  if (model.has_experts()) {
    ExpertSpec spec = expert_spec_of(model, problem.dtype, tokens);
    lay_out(spec.shape.chain);
    return tune(spec, execution, flags.budget_s);
  }
  BlockSpec spec = spec_of(model, problem.dtype, tokens);
  lay_out(spec.shape);
  return tune(spec, execution, flags.budget_s);
}

std::vector<TunedCell> tune_cells(const Problem& problem, const TuneFlags& flags) {
  Progress progress(problem.models.size() * problem.tokens.size());
  std::vector<TunedCell> cells;
  for (const Model& model : problem.models) {
    for (const std::int64_t tokens : problem.tokens) {
      progress.step(describe_cell(model, tokens));
      cells.push_back({model, tokens, tune_cell(problem, flags, model, tokens)});
    }
  }
  return cells;
}

void print_cells(const std::vector<TunedCell>& cells) {
  Table table({"model", "weights", "tokens", "untuned us", "best plan us", "cuBLASLt us", "gain",
               "tried", "seconds", "route", "choice"});
  for (const auto& [model, tokens, report] : cells) {
    table.add_row({model.name, precision_name(model.weights), std::to_string(tokens),
                   time_text(report.untuned_us),
                   time_text(report.hopper_us ? report.hopper_us : report.portable_us),
                   time_text(report.cublaslt_us), ratio_text(report.untuned_us / report.tuned_us),
                   std::to_string(report.candidates), fmt::format("{:.1f}", report.elapsed_s),
                   report.backend, report.choice});
  }
  table.print();
  for (const auto& [model, tokens, report] : cells) {
    for (const std::string& reason : report.rejected) {
      fmt::print("rejected for {}: {}\n", describe_cell(model, tokens), reason);
    }
  }
}

Json json_of(const TunedCell& cell) {
  const TuneReport& report = cell.report;
  Json json = to_json(cell.model);
  json.update({{"tokens", cell.tokens},
               {"backend", report.backend},
               {"choice", report.choice},
               {"tuned_us", report.tuned_us},
               {"untuned_us", report.untuned_us},
               {"hopper_us", or_null(report.hopper_us)},
               {"portable_us", or_null(report.portable_us)},
               {"cublaslt_us", or_null(report.cublaslt_us)},
               {"candidates", report.candidates},
               {"rejected", report.rejected},
               {"elapsed_s", report.elapsed_s},
               {"cache_file", or_null(report.cache_file)},
               {"cache_error", or_null(report.cache_error)}});
  return json;
}

void tune_problem(TuneFlags& flags) {
  const Problem problem = flags.problem.resolve();
  for (const Model& model : problem.models) {
    if (!flags.transposed || !model.weights.quantization) continue;
    throw InvalidArgument(
        "--transposed is for 16-bit weights: quantised ones have the same plans in either order");
  }
  if (problem.why_cpu) {
    throw DeviceError(fmt::format("tune needs a GPU, but {}", *problem.why_cpu));
  }
  flags.report.open();
  const std::vector<TunedCell> cells = tune_cells(problem, flags);

  fmt::print("{} on {}\n\n", name(problem.dtype), describe_device(problem));
  print_cells(cells);
  const auto unsaved = std::ranges::find_if(
      cells, [](const TunedCell& cell) { return cell.report.cache_file.empty(); });
  if (unsaved == cells.end()) {
    fmt::print("\nSaved in {}\n", cache_directory().string());
  } else {
    fmt::print(stderr, "tilepipe: warning: not saved: {}\n", unsaved->report.cache_error);
  }
  Json list = Json::array();
  for (const TunedCell& cell : cells) list.push_back(json_of(cell));
  flags.report.write(
      "tune", problem.device,
      {{"dtype", name(problem.dtype)}, {"transposed", flags.transposed}, {"cells", list}});
}

}  // namespace

void add_tune(CLI::App& app) {
  CLI::App* verb = app.add_subcommand("tune", "Measure ways to run a block, and save the fastest");
  const auto flags = std::make_shared<TuneFlags>();
  flags->problem.add_to(*verb, {.lists = true});
  // Only pipelined calls on the whole GPU take a winner.
  for (const char* flag : {"--no-pipelined", "--max-sms"})
    verb->remove_option(verb->get_option(flag));
  verb->add_flag("--transposed", flags->transposed,
                 "The weights lie in [in, out] order, as GPT-2's");
  verb->add_option("--budget-s", flags->budget_s, "Seconds to spend on each model and token count")
      ->check(positive_seconds())
      ->capture_default_str();
  flags->report.add_to(*verb);
  verb->callback([flags] { tune_problem(*flags); });
}

}  // namespace tilepipe::cli
