#include "parallel_problem.hpp"

#include <fmt/format.h>

#include "bench_suite.hpp"
#include "flag_checks.hpp"
#include "presets.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::cli {
namespace {

/// The paper's problem, or one of its form that the CPU back end finishes in a second.
void apply_parallel_defaults(const CLI::App& verb, Problem& problem) {
  const bool on_cpu = problem.device.is_cpu();
  if (verb.count("--tokens") == 0) {
    problem.tokens =
        on_cpu ? std::vector<std::int64_t>{128, 512} : std::vector<std::int64_t>{1024, 4096, 16384};
  }
  if (verb.count("--model") + verb.count("--hidden") == 0) {
    problem.set_models({on_cpu ? Model{"256x256", {256, 256, Activation::kIdentity}}
                               : Model{"paper", find_preset("paper")->block}});
  }
}

void require_equal_layers(const Model& model, int layers) {
  const checkpoint::BlockShape& block = model.block;
  if (block.hidden == block.intermediate && !block.gated && !block.bias) return;
  throw InvalidArgument(
      fmt::format("--layers {} needs equal widths and neither gate nor bias, but {} is {}", layers,
                  model.name, describe(block)));
}

}  // namespace

BlockSpec ParallelProblem::spec(const Model& model, std::int64_t token_count) const {
  BlockSpec result = spec_of(model, dtype, token_count);
  auto& shapes = result.shape.layer_storage;
  for (int last = 2; last < layers; ++last) {
    shapes[last] = shapes[last - 1];
    shapes[last - 1] = shapes[0];
  }
  result.shape.layer_count = layers;
  return quantized(result, result.quantization);
}

std::string ParallelProblem::describe_block(const Model& model) const {
  if (layers == 2) return describe(model.block);
  return fmt::format("{0} layers of {1} -> {1}, {2}", layers, model.block.hidden,
                     name(model.block.activation));
}

void ParallelFlags::add_to(CLI::App& verb, bool lists) {
  lists_ = lists;
  devices_.add_to(verb, lists);
  // The strategy says what is pipelined.
  verb.get_option("--no-pipelined")->excludes("--devices", "--partitions");
  verb.add_option("--layers", layers_, "On several devices: a chain of this many equal layers")
      ->check(integer_from(2, kMaxLayers));
}

std::optional<ParallelProblem> ParallelFlags::resolve(const CLI::App& verb,
                                                      const Problem& problem) const {
  ParallelProblem parallel{problem, devices_.resolve(problem.device), layers_};
  if (parallel.device_sets.empty()) {
    if (verb.count("--layers") == 0) return std::nullopt;
    throw InvalidArgument("--layers needs --devices or --partitions");
  }
  for (const Model& model : problem.models) require_dense(model, "a run on several devices");
  parallel.device = parallel.device_sets.front().device();
  if (lists_) apply_parallel_defaults(verb, parallel);
  if (layers_ != 2) {
    for (const Model& model : parallel.models) require_equal_layers(model, layers_);
  }
  return parallel;
}

}  // namespace tilepipe::cli
