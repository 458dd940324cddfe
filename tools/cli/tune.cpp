// `tilepipe tune`: finds the fastest plan or cuBLASLt algorithm for each problem, and saves it for
// later calls.
#include "measure/tune.hpp"

#include <memory>

#include "problem.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

struct TuneFlags {
  ProblemFlags problem;
  Outputs outputs;
  double budget_s = kDefaultTuneBudgetS;
  bool transposed = false;
};

Json tune_cell(const Problem& problem, const TuneFlags& flags, const Model& model,
               std::int64_t tokens) {
  BlockSpec spec = model.spec(tokens);
  for (int i = 0; i < spec.shape.layer_count; ++i)
    spec.shape.layer_storage[i].transposed = flags.transposed;
  const TuneReport report =
      tune(spec, {.device = problem.device, .options = problem.options}, flags.budget_s);
  return cell_json(model, tokens,
                   {{"backend", report.backend},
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
}

void print_tuned(const Problem& problem, const Json& cells) {
  const auto best_plan = [](const Json& cell) {
    return Column("", cell["hopper_us"].is_null() ? "portable_us" : "hopper_us").text(cell);
  };
  const auto gain = [](const Json& cell) {
    return fmt::format("{:.3f}", cell["untuned_us"].get<double>() / cell["tuned_us"].get<double>());
  };
  fmt::print("{} on {}\n\n", name(problem.dtype), problem.describe_device());
  print_records(cells, cell_columns({{"untuned us", "untuned_us"},
                                     {"best plan us", best_plan},
                                     {"cuBLASLt us", "cublaslt_us"},
                                     {"gain", gain},
                                     {"tried", "candidates"},
                                     {"seconds", "elapsed_s"},
                                     {"route", "backend"},
                                     {"choice", "choice"}}));
}

void tune_problem(const TuneFlags& flags) {
  const Problem problem = flags.problem.resolve();
  if (flags.transposed && problem.has_quantized_weights()) {
    throw InvalidArgument(
        "--transposed is for 16-bit weights: quantised ones have the same plans in either order");
  }
  if (problem.why_cpu) {
    throw DeviceError(fmt::format("tune needs a GPU, but {}", *problem.why_cpu));
  }
  Json cells = Json::array();
  std::string rejections;
  std::optional<std::string> why_unsaved;
  problem.for_each_cell([&](const Model& model, std::int64_t tokens) {
    const Json& cell = cells.emplace_back(tune_cell(problem, flags, model, tokens));
    for (const Json& reason : cell["rejected"])
      rejections += fmt::format("rejected for {}: {}\n", describe_cell(model, tokens),
                                reason.get<std::string>());
    if (!why_unsaved && !cell["cache_error"].is_null())
      why_unsaved = cell["cache_error"].get<std::string>();
  });

  print_tuned(problem, cells);
  fmt::print("{}", rejections);
  if (why_unsaved) {
    fmt::print(stderr, "tilepipe: warning: not saved: {}\n", *why_unsaved);
  } else if (std::ranges::any_of(cells,
                                 [](const Json& cell) { return !cell["cache_file"].is_null(); })) {
    fmt::print("\nSaved in {}\n", cache_directory().string());
  }
  flags.outputs.write_report(
      problem.device,
      {{"dtype", name(problem.dtype)}, {"transposed", flags.transposed}, {"cells", cells}});
}

}  // namespace

void add_tune(CLI::App& app) {
  CLI::App* verb = app.add_subcommand("tune", "Measure plans for a block, and save the fastest");
  const auto flags = std::make_shared<TuneFlags>();
  flags->problem.add_to(*verb, {.lists = true});
  // Only pipelined calls on the whole GPU take a winner.
  for (const char* flag : {"--no-pipelined", "--max-sms"})
    verb->remove_option(verb->get_option(flag));
  verb->add_flag("--transposed", flags->transposed,
                 "The weights lie in [in, out] order, as GPT-2's")
      ->excludes("--span");
  verb->add_option("--budget-s", flags->budget_s, "Seconds to spend on each model and token count")
      ->check(positive_seconds())
      ->capture_default_str();
  flags->outputs.run(*verb, [flags] { tune_problem(*flags); });
}

}  // namespace tilepipe::cli
