// tilepipe run: one MLP block, from a checkpoint or on random data, checked and timed.
#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <random>
#include <utility>

#include "checkpoint/file_error.hpp"
#include "checkpoint_operation.hpp"
#include "core/number_format.hpp"
#include "problem.hpp"
#include "progress.hpp"
#include "results.hpp"
#include "verbs.hpp"

namespace tilepipe::cli {
namespace {

using checkpoint::Array;

struct RunFlags {
  ProblemFlags problem;
  Outputs outputs;
  std::int64_t layer = 0;
  std::optional<std::string> input;
  const Output* output = nullptr;
};

struct LoadedBlock {
  std::vector<BlockPart> parts;
  checkpoint::ReadFormats formats;
  std::int64_t tokens = 0;
  /// For a checkpoint: the input, and later the output, which has its shape.
  Array array = {};
};

void refuse_checkpoint_flags(const CLI::App& verb, const Model& model) {
  for (const char* flag : {"--layer", "--input", "--output"}) {
    if (verb.count(flag) == 0) continue;
    throw InvalidArgument(fmt::format(
        "{} needs --model to be a checkpoint folder, but '{}' is a shape with random weights", flag,
        model.name));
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

LoadedBlock load_checkpoint(const CLI::App& verb, const Problem& problem, const RunFlags& flags) {
  const Model& model = problem.models.front();
  checkpoint::ReadRequest request{.quantization = model.weights.quantization};
  request.dequantizes = !problem.precisions.empty() && !request.quantization;
  if (verb.count("--dtype") > 0 || request.dequantizes) request.dtype = problem.dtype;
  checkpoint::LayerWeights weights =
      checkpoint::read_layer_weights(model.folder.value(), flags.layer, request);
  const checkpoint::ReadFormats formats = weights.formats;
  const std::int64_t hidden = weights.shape().hidden;
  Array input = flags.input ? read_input(*flags.input, hidden, formats.dtype)
                            : random_input(problem.tokens.front(), hidden, formats.dtype);
  return {checkpoint_parts(problem.device, std::move(weights), input), formats,
          std::ssize(input.values) / hidden, std::move(input)};
}

LoadedBlock load_random(const Problem& problem) {
  const Model& model = problem.models.front();
  return {{{model.block, random_operation(problem.device, model.spec(problem.tokens.front()))}},
          {problem.dtype, {model.weights.quantization}},
          problem.tokens.front()};
}

/// The first part's output replaces the input, and a shared expert's is added to it.
void collect_output(const BlockPart& part, Array& array) {
  std::vector<std::uint16_t> values(array.values.size());
  part.operation.operands.output.download(values.data(), values.size() * kElementBytes);
  for (std::size_t i = 0; i < values.size() && !part.token_weights.empty(); ++i) {
    const float added =
        part.token_weights[i / part.shape.hidden] * to_float(array.dtype, values[i]);
    values[i] = from_float(array.dtype, to_float(array.dtype, array.values[i]) + added);
  }
  array.values = std::move(values);
}

Measurement check_and_time(const Problem& problem, const BlockPart& part, LoadedBlock& block) {
  Harness harness(part.operation);
  if (block.tokens == 0) return harness.describe(problem.options);
  Measurement result = measure({harness.record(problem.options)}, {.limit_s = 1}).front();

  if (!block.array.values.empty()) collect_output(part, block.array);
  // The reference covers a sample of the rows, and an overflow may lie in any.
  const auto is_finite = [&](std::uint16_t bits) {
    return std::isfinite(to_float(block.array.dtype, bits));
  };
  if (!std::ranges::all_of(block.array.values, is_finite))
    result.error = std::numeric_limits<double>::quiet_NaN();
  return result;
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

void print_summary(const Problem& problem, const RunFlags& flags, const LoadedBlock& block,
                   const std::vector<Measurement>& results) {
  const Model& model = problem.models.front();
  const Measurement& result = results.front();
  std::vector<Row> rows{
      {"model", model.folder ? fmt::format("{}, layer {}", model.name, flags.layer)
                             : model.name + ", random weights"},
      {"block", describe(model)},
      {"weights", describe_weights(block.formats)},
      {"input", fmt::format("{}, {} x {}, {}", flags.input.value_or("random"), block.tokens,
                            model.span ? model.span->attended : model.block.hidden,
                            name(block.formats.dtype))},
      {"device", problem.describe_device()},
      {"back end", describe_route(to_json(result))}};
  if (result.route.plan) rows.push_back({"plan", result.choice});
  rows.push_back({"error", describe_error(result)});
  rows.push_back({"latency", fmt::format("{:.1f} us", result.latency_us)});
  if (results.size() > 1) {
    rows.push_back({"shared expert", describe(block.parts.back().shape)});
    rows.push_back({"its error", describe_error(results.back())});
    rows.push_back({"its latency", fmt::format("{:.1f} us", results.back().latency_us)});
  }
  if (flags.output->path && std::ranges::all_of(results, &Measurement::passed))
    rows.push_back({"output", *flags.output->path});
  print_rows(rows);
}

void run_verb(const CLI::App& verb, const RunFlags& flags) {
  Problem problem = flags.problem.resolve();
  Model& model = problem.models.front();
  if (!model.folder) refuse_checkpoint_flags(verb, model);

  Progress progress(2);
  progress.step(fmt::format(
      "{}, and computing the FP32 reference",
      model.folder ? fmt::format("reading layer {}", flags.layer) : "making random data"));
  LoadedBlock block = model.folder ? load_checkpoint(verb, problem, flags) : load_random(problem);
  model.block = block.parts.front().shape;  // The layers of a model may differ.
  if (block.tokens > 0) progress.step(fmt::format("running on {}", device_name(problem.device)));
  std::vector<Measurement> results;
  results.reserve(block.parts.size());
  for (const BlockPart& part : block.parts) results.push_back(check_and_time(problem, part, block));
  progress.clear();

  const bool passed = std::ranges::all_of(results, &Measurement::passed);
  if (flags.output->file && passed) checkpoint::write_npy(*flags.output->file, block.array);
  print_summary(problem, flags, block, results);
  const std::vector<std::string> precisions = precision_names(block.formats);
  Json fields = {{"layer", model.folder ? Json(flags.layer) : Json()},
                 {"precision", precisions.size() == 1 ? precisions.front() : "mixed"},
                 {"precisions", precisions},
                 {"dequantized", block.formats.dequantized},
                 {"dtype", name(block.formats.dtype)},
                 {"passed", passed}};
  if (results.size() > 1) {
    fields["shared_expert"] =
        merged({{"intermediate", block.parts.back().shape.intermediate}}, to_json(results.back()));
  }
  flags.outputs.write_report(
      problem.device, cell_json(model, block.tokens, merged(fields, to_json(results.front()))));
  for (const Measurement& result : results) fail_unless_passed(result, block.formats.dtype);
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
  flags->output = &flags->outputs.add(*verb, "--output", "The float32 .npy result", "--input");
  verb->get_option("--span")->excludes("--layer", "--input", "--output");
  flags->outputs.run(*verb, [verb, flags] { run_verb(*verb, *flags); });
}

}  // namespace tilepipe::cli
