// tilepipe run: one MLP block, from a checkpoint or on random data, checked and timed.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "bench_suite.hpp"
#include "checkpoint/file_error.hpp"
#include "checkpoint_block.hpp"
#include "core/number_format.hpp"
#include "expert_problem.hpp"
#include "flag_checks.hpp"
#include "report.hpp"
#include "table.hpp"
#include "tilepipe/errors.hpp"
#include "trial.hpp"
#include "tune/random_block.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

namespace fs = std::filesystem;
using checkpoint::Array;
using checkpoint::same_destination;

struct RunFlags {
  ProblemFlags problem;
  JsonReport report;
  std::int64_t layer = 0;
  std::optional<std::string> input;
  std::optional<std::string> output;
};

struct Outcome {
  Trial trial;
  std::optional<Array> output = std::nullopt;
  checkpoint::ReadFormats formats = {};
};

void refuse_checkpoint_flags(const CLI::App& verb, const Model& model) {
  for (const char* flag : {"--layer", "--input", "--output"}) {
    if (verb.count(flag) == 0) continue;
    throw InvalidArgument(fmt::format(
        "{} needs --model to be a checkpoint folder, but '{}' is a shape with random weights", flag,
        model.name));
  }
}

void refuse_to_overwrite_checkpoint(const std::string& destination, const fs::path& folder) {
  for (const fs::path& file : fs::directory_iterator(folder)) {
    const bool is_read = file.filename() == "config.json" || file.extension() == ".safetensors" ||
                         file.filename() == "model.safetensors.index.json" ||
                         file.filename() == "hf_quant_config.json";
    if (is_read && fs::exists(file) && same_destination(destination, file)) {
      throw checkpoint::FileError(destination, "is part of the checkpoint, and is not overwritten");
    }
  }
}

/// --output may be --input, which has been read whole by the time it is replaced.
void refuse_clashing_files(const RunFlags& flags, const fs::path& folder) {
  const std::optional<std::string>& report = flags.report.path();
  for (const auto& destination : {flags.output, report}) {
    if (destination) refuse_to_overwrite_checkpoint(*destination, folder);
  }
  const bool has_input = flags.input && fs::exists(*flags.input);
  for (const auto& array : {has_input ? flags.input : std::nullopt, flags.output}) {
    if (report && array && same_destination(*report, *array)) {
      throw checkpoint::FileError(*report,
                                  "--json must not be the same file as --input or --output");
    }
  }
}

Array read_input(const std::string& path, std::int64_t hidden, DType dtype) {
  Array input = checkpoint::read_npy(path, dtype);
  if (input.shape.empty() || input.shape.back() != hidden) {
    throw checkpoint::FileError(
        path, fmt::format("has the shape [{}], but its last dimension must be the model's hidden "
                          "size, {}",
                          fmt::join(input.shape, ", "), hidden));
  }
  return input;
}

Array random_input(std::int64_t tokens, std::int64_t hidden, DType dtype) {
  Array input{dtype, {tokens, hidden}, std::vector<std::uint16_t>(tokens * hidden)};
  std::mt19937 generator;
  std::normal_distribution<float> normal;
  std::ranges::generate(input.values, [&] { return from_float(dtype, normal(generator)); });
  return input;
}

Array input_of(const Problem& problem, const RunFlags& flags, DType dtype) {
  const std::int64_t hidden = problem.models.front().block.hidden;
  return flags.input ? read_input(*flags.input, hidden, dtype)
                     : random_input(problem.tokens.front(), hidden, dtype);
}

/// The reference covers a sample of the rows, and an overflow may lie in any.
Outcome failing_unless_finite(Trial trial, Array output, checkpoint::ReadFormats formats) {
  const auto is_finite = [&](std::uint16_t bits) {
    return std::isfinite(to_float(output.dtype, bits));
  };
  if (!std::ranges::all_of(output.values, is_finite)) {
    trial.error = std::numeric_limits<double>::quiet_NaN();
  }
  return {trial, std::move(output), std::move(formats)};
}

checkpoint::ReadRequest request_of(const CLI::App& verb, const Problem& problem) {
  checkpoint::ReadRequest request{.quantization = problem.models.front().weights.quantization};
  request.dequantizes = !problem.precisions.empty() && !request.quantization;
  if (verb.count("--dtype") > 0 || request.dequantizes) request.dtype = problem.dtype;
  return request;
}

Outcome run_checkpoint(const Problem& problem, const RunFlags& flags,
                       const checkpoint::ReadRequest& request) {
  const Model& model = problem.models.front();
  Progress progress(1 + kTrialSteps);
  progress.step(fmt::format("reading layer {}", flags.layer));
  if (model.has_experts()) {
    auto weights = checkpoint::read_expert_weights(*model.folder, flags.layer, request);
    const checkpoint::ReadFormats formats = weights.formats;
    Array values = input_of(problem, flags, formats.dtype);
    progress.step("routing, and computing the FP32 reference");
    ExpertTestbed testbed(checkpoint_experts(problem.device, std::move(weights), values),
                          problem.options);
    const Trial trial = run_trial(problem, values.dtype, testbed, progress);
    values.values = testbed.output();
    return failing_unless_finite(trial, std::move(values), formats);
  }
  auto weights = checkpoint::read_block_weights(*model.folder, flags.layer, request);
  const checkpoint::ReadFormats formats = weights.formats;
  Array input = input_of(problem, flags, formats.dtype);
  const CheckpointBlock block(problem.device, std::move(weights), std::move(input));
  const Trial trial = run_trial(problem, {&block.chain(), 1}, progress);
  return failing_unless_finite(trial, block.output(), formats);
}

Outcome run_random(const Problem& problem) {
  Progress progress(1 + kTrialSteps);
  progress.step("making random data");
  const Model& model = problem.models.front();
  const std::int64_t tokens = problem.tokens.front();
  const checkpoint::ReadFormats formats{problem.dtype, {model.weights.quantization}};
  if (model.has_experts()) {
    ExpertData data = random_experts(problem.device, expert_spec_of(model, problem.dtype, tokens));
    progress.step("computing the FP32 reference");
    ExpertTestbed testbed(std::move(data), problem.options);
    return {run_trial(problem, problem.dtype, testbed, progress), std::nullopt, formats};
  }
  RandomBlock block(problem.device, spec_of(model, problem.dtype, tokens));
  block.poison_output();
  std::vector<Chain> chains(block.weight_sets(tokens));
  for (int set = 0; set < std::ssize(chains); ++set) chains[set] = block.chain(set, tokens);
  return {run_trial(problem, chains, progress), std::nullopt, formats};
}

std::vector<std::string> precision_names(const checkpoint::ReadFormats& formats) {
  std::vector<std::string> names;
  names.reserve(formats.kinds.size());
  for (const auto& kind : formats.kinds) names.push_back(precision_name({formats.dtype, kind}));
  return names;
}

std::string describe_weights(const checkpoint::ReadFormats& formats) {
  const std::string used = fmt::format("{}", fmt::join(precision_names(formats), " and "));
  if (formats.dequantized.empty()) return used;
  return fmt::format("{}; read as {}, dequantised to {}", used,
                     fmt::join(formats.dequantized, " and "), name(formats.dtype));
}

void print_summary(const Problem& problem, const RunFlags& flags, const Outcome& outcome) {
  const Trial& trial = outcome.trial;
  const Model& model = problem.models.front();
  Table table;
  table.add_row({"model", model.folder ? fmt::format("{}, layer {}", model.name, flags.layer)
                                       : model.name + ", random weights"});
  table.add_row({"block", describe(model.block)});
  table.add_row({"weights", describe_weights(outcome.formats)});
  table.add_row({"input", fmt::format("{}, {} x {}, {}", flags.input.value_or("random"),
                                      trial.tokens, model.block.hidden, name(trial.dtype))});
  table.add_row({"device", describe_device(problem)});
  table.add_row(
      {"back end", describe_backend(trial.route.backend, trial.route.tuned, trial.dequantizes)});
  if (trial.route.plan) table.add_row({"plan", describe(*trial.route.plan)});
  table.add_row({"error", describe_error(trial)});
  table.add_row({"latency", fmt::format("{:.1f} us", trial.latency_us)});
  if (flags.output && trial.passed()) table.add_row({"output", *flags.output});
  table.print();
}

nlohmann::ordered_json report_fields(const Model& model, std::int64_t layer,
                                     const Outcome& outcome) {
  Json fields = to_json(model);
  fields["layer"] = model.folder ? Json(layer) : Json();
  const std::vector<std::string> precisions = precision_names(outcome.formats);
  fields["precision"] = precisions.size() == 1 ? precisions.front() : "mixed";
  fields["precisions"] = precisions;
  fields["dequantized"] = outcome.formats.dequantized;
  fields.update(to_json(outcome.trial));
  return fields;
}

void run_verb(const CLI::App& verb, RunFlags& flags) {
  const Problem problem = flags.problem.resolve();
  const Model& model = problem.models.front();
  if (model.folder) {
    refuse_clashing_files(flags, *model.folder);
  } else {
    refuse_checkpoint_flags(verb, model);
  }
  const auto output_file = flags.output ? std::optional(open_output(*flags.output)) : std::nullopt;
  flags.report.open();

  const Outcome outcome = model.folder ? run_checkpoint(problem, flags, request_of(verb, problem))
                                       : run_random(problem);
  const Trial& trial = outcome.trial;

  if (output_file && trial.passed()) checkpoint::write_npy(*output_file, *outcome.output);
  print_summary(problem, flags, outcome);
  flags.report.write("run", problem.device, report_fields(model, flags.layer, outcome));
  if (!trial.passed()) throw std::runtime_error(explain_failure(trial));
}

}  // namespace

void add_run(CLI::App& app) {
  CLI::App* verb =
      app.add_subcommand("run", "Run one MLP block, check it against FP32 and time it");
  const auto flags = std::make_shared<RunFlags>();
  flags->problem.add_to(*verb, {});
  verb->get_option("--dtype")
      ->description("bf16 or fp16; by default fp16 only for an FP16 checkpoint")
      ->default_str("");
  verb->add_option("--layer", flags->layer, "The checkpoint's layer, counted from 0")
      ->check(integer_from(0, std::numeric_limits<int>::max()))
      ->capture_default_str();
  verb->add_option("--input", flags->input, "A .npy array [..., hidden]; random if not given")
      ->type_name("FILE")
      ->excludes("--tokens");
  verb->add_option("--output", flags->output, "The float32 .npy result; - is standard output")
      ->type_name("FILE");
  flags->report.add_to(*verb);
  verb->callback([verb, flags] { run_verb(*verb, *flags); });
}

}  // namespace tilepipe::cli
