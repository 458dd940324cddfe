#include "measure/harness.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "plan/machine.hpp"

namespace tilepipe {
namespace {

bool may_round(const Route& route) {
  return route.plan ? !route.plan->is_decode : route.backend != kGemvName;
}

}  // namespace

void Measurement::require_passed() const {
  if (passed()) return;
  throw WrongResult(
      fmt::format("the relative error is {:.1e}, but must be under {:.1e}", error, error_limit));
}

Measurement Candidate::verify(double warm_up_us) const {
  poison();
  Buffer(operation->operands.output).fill(0xFF);
  replay(warm_up_us);
  Measurement result = description;
  for (const SpotCheck& reference : operation->references) {
    const double error = reference.error(may_round(description.route));
    if (std::isnan(error) || error > result.error) result.error = error;
  }
  return result;
}

std::vector<Measurement> measure(const std::vector<Candidate>& candidates, const Effort& effort,
                                 double warm_up_us) {
  check();  // One missed deadline is enough: the rounds would wait for many.
  std::vector<Recording> recordings(candidates.size());
  std::ranges::transform(candidates, recordings.begin(), &Candidate::replay);
  std::vector<Measurement> results;
  for (const double latency_us : compare(recordings, effort)) {
    results.push_back(candidates[results.size()].verify(warm_up_us));
    results.back().latency_us = latency_us;
    check();
  }
  return results;
}

Harness::Harness(Operation operation, Timer timer)
    : operation_(std::make_shared<Operation>(std::move(operation))), timer_(std::move(timer)) {}

Measurement Harness::describe(const Options& options) const {
  const Execution execution{.device = operation_->operands.device, .options = options};
  const Route route = operation_->route(execution);
  return {route, route.plan ? tilepipe::describe(*route.plan) : "", route.dequantizes,
          operation_->references.front().limit(may_round(route))};
}

std::optional<double> Harness::floor_us() const {
  const Device device = operation_->operands.device;
  if (device.is_cpu()) return std::nullopt;
  const Machine& machine = machine_for(gpu::properties(device.gpu).name);
  return std::max(operation_->bytes / (machine.dram_gb_per_s * 1e3),
                  operation_->flops / (peak_tflops(machine, operation_->main_loop) * 1e6));
}

Candidate Harness::record(const Options& options, const Overrides& overrides) {
  const Measurement description = describe(options);
  Candidate candidate = record_with(
      options, [operation = operation_, overrides](const Execution& execution, int set) {
        operation->run(execution, set, overrides);
      });
  candidate.description = description;
  return candidate;
}

Candidate Harness::record_choice(const Options& options, const Tuned& choice) {
  Candidate candidate =
      record_with(options, [operation = operation_, choice](const Execution& execution, int set) {
        if (const auto* plan = std::get_if<Plan>(&choice))
          return operation->run(execution, set, {.plan = *plan});
        operation->run_cublaslt(execution, set, std::get<gpu::CublasLtChoice>(choice));
      });
  Measurement& description = candidate.description;
  if (const auto* plan = std::get_if<Plan>(&choice)) description.route.plan = *plan;
  description.error_limit = operation_->references.front().limit(may_round(description.route));
  return candidate;
}

std::pair<Candidate, TraceBuffer> Harness::record_traced(const Options& options) {
  const Measurement description = describe(options);
  const Plan plan = description.route.plan.value();
  const Device device = operation_->operands.device;
  // Each call overwrites the records of the one before, unless that could leave some behind.
  const int copies = operation_->has_varying_tasks ? operation_->weight_sets : 1;
  const TraceBuffer buffer(
      device, operation_->trace_layout({.device = device, .options = options}, plan), copies);
  Candidate candidate =
      record_with(options, [=, operation = operation_](const Execution& execution, int set) {
        operation->run(execution, set, {.probe = Probe{buffer.data(set % copies)}});
      });
  candidate.description = description;
  return {candidate, buffer};
}

Candidate Harness::record_calls(const TimedCall& call, std::function<void()> poison) const {
  return {operation_,
          std::move(poison),
          {.error_limit = operation_->references.front().limit()},
          timer_.record(operation_->weight_sets,
                        [call, operands_owner = operation_](CUstream_st* stream, int set) {
                          call(stream, set);
                        })};
}

Candidate Harness::record_with(const Options& options, const Operation::Function<void, int>& call) {
  const Device device = operation_->operands.device;
  const std::size_t bytes = operation_->workspace_size({.device = device, .options = options});
  if (bytes > workspace_.bytes()) workspace_ = Buffer(device, bytes);
  return record_calls(
      [=, workspace = workspace_](CUstream_st* stream, int set) {
        call({device, stream, {workspace.data(), workspace.bytes()}, options}, set);
      },
      [workspace = workspace_]() mutable { workspace.fill(0xFF); });
}

}  // namespace tilepipe
