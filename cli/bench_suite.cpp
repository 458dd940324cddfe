#include "bench_suite.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "api/dispatch.hpp"
#include "api/mixed_chain.hpp"
#include "plan/machine.hpp"
#include "progress.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::cli {
namespace {

/// The measurements of one cell, while their times are still to come.
struct Lineup {
  std::vector<Measurement*> measurements;
  std::vector<Testbed*> testbeds;
  std::vector<Recording> recordings;

  void add(Measurement& measurement, Testbed& testbed, Recording recording) {
    testbeds.push_back(&testbed);
    measurements.push_back(&measurement);
    recordings.push_back(std::move(recording));
  }
};

Measurement describe_route(const Chain& chain, const Execution& execution) {
  const Route route = route_of(chain, execution);
  return {.backend = std::string(route.backend),
          .choice = route.plan ? describe(*route.plan) : "",
          .plan = route.plan,
          .tuned = route.tuned,
          .dequantizes = dequantizes(chain, execution)};
}

Cell measure_cell(const Problem& problem, const Model& model, Testbed& testbed, Testbed& baseline,
                  int rounds) {
  const ChainShape shape = shape_of(testbed.chain());
  Cell cell{.model = model, .tokens = shape.tokens};
  Lineup lineup;
  if (!problem.device.is_cpu()) {
    const gpu::Properties& card = gpu::properties(problem.device.gpu);
    cell.floor_us = floor_us(machine_for(card.name, card.sms), shape);
    const Contender best = best_of_cublaslt(baseline, problem.options);
    cell.cublaslt = {std::string(backend_of(best.tuned)), describe(best.tuned, shape.layer_count)};
    lineup.add(*cell.cublaslt, baseline, best.recording);
  }
  Options unpipelined = problem.options;
  unpipelined.pipelined = false;
  for (const auto& [measurement, options] :
       {std::pair(&cell.unpipelined, unpipelined), std::pair(&cell.tilepipe, problem.options)}) {
    *measurement = describe_route(testbed.chain(), {.device = problem.device, .options = options});
    lineup.add(*measurement, testbed, testbed.record(options));
  }

  const std::vector<double> times_us = compare(lineup.recordings, {.rounds = rounds});
  for (std::size_t i = 0; i < times_us.size(); ++i) {
    lineup.measurements[i]->latency_us = times_us[i];
    lineup.measurements[i]->relative_error = lineup.testbeds[i]->error_of(lineup.recordings[i]);
    lineup.measurements[i]->error_limit = lineup.testbeds[i]->error_limit();
  }
  return cell;
}

}  // namespace

BlockSpec spec_of(const Model& model, DType dtype, std::int64_t tokens) {
  const checkpoint::BlockShape& block = model.block;
  const BlockSpec spec{
      .dtype = dtype,
      .shape = mlp_shape(tokens, block.hidden, block.intermediate, block.activation, block.gated),
      .biased = block.bias};
  return quantized(spec, model.weights.quantization);
}

std::optional<RandomBlock> baseline_block(Device device, const BlockSpec& spec) {
  if (!spec.quantization || device.is_cpu()) return std::nullopt;
  return RandomBlock(device, quantized(spec, std::nullopt));
}

Contender best_of_cublaslt(Testbed& testbed, const Options& options) {
  Search search([&](const Tuned& candidate) { return testbed.record(options, candidate); },
                testbed.chain().layer_count);
  // A budget would drop candidates in just the largest cells, and so flatter tilepipe there.
  const std::optional<Contender> best =
      search.fastest_cublaslt(std::nullopt, std::numeric_limits<double>::infinity());
  if (!best) throw DeviceError("the baseline cannot run: " + search.rejected().front());
  return *best;
}

std::vector<Cell> measure_suite(const Problem& problem, int rounds) {
  const std::int64_t most_tokens = std::ranges::max(problem.tokens);
  const Timer timer(problem.device);
  Progress progress(problem.models.size() * problem.tokens.size());
  std::vector<Cell> cells;
  for (const Model& model : problem.models) {
    const BlockSpec spec = spec_of(model, problem.dtype, most_tokens);
    RandomBlock block(problem.device, spec);
    std::optional<RandomBlock> wide = baseline_block(problem.device, spec);
    for (const std::int64_t tokens : problem.tokens) {
      progress.step(describe_cell(model, tokens));
      Testbed testbed(block, timer, tokens);
      std::optional<Testbed> baseline;
      if (wide) baseline.emplace(*wide, timer, tokens);
      cells.push_back(measure_cell(problem, model, testbed, wide ? *baseline : testbed, rounds));
    }
  }
  return cells;
}

}  // namespace tilepipe::cli
