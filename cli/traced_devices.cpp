#include "traced_devices.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "parallel/linked_launch.hpp"
#include "parallel_testbed.hpp"
#include "tilepipe/errors.hpp"
#include "traced_call.hpp"

namespace tilepipe::cli {
namespace {

/// A fused step and the memory, on its own device, that its tasks are recorded in.
struct ProbedStep {
  int index = 0;
  int device = 0;
  Plan plan = {};
  RecordedLaunch launch = {};
  Buffer on_device = {};
  std::vector<TaskRecord> records = {};
  std::size_t skipped_records = 0;
};

void require_tasks(Strategy strategy, std::string_view why) {
  if (strategy != Strategy::kMicroBatch && strategy != Strategy::kTensor) return;
  throw InvalidArgument(
      fmt::format("'{}' runs on cuBLASLt, but only tilepipe's own tasks can be traced{}{}",
                  name(strategy), why.empty() ? "" : ". It was taken because ", why));
}

StageRole role_of(const ParallelPlan& plan, const Product& product) {
  const auto has_flags = [&](const Place& place) { return plan.buffers[place.buffer].has_flags; };
  return {.layer = plan.shards[product.shard].layer,
          .awaits_peer = product.input && has_flags(*product.input),
          .signals_peer = std::ranges::any_of(product.deliveries, has_flags, &Delivery::target)};
}

std::vector<ProbedStep> probe_fused_steps(const ParallelBlock& block, std::int64_t tokens) {
  const ParallelPlan& plan = plan_of(block, tokens);
  std::vector<ProbedStep> probed;
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    const Step& step = plan.steps[index];
    const std::int64_t rows = tokens_of(plan, step, tokens).size();
    if (step.kind != Step::Kind::kFused || rows == 0) continue;
    const ChainShape shape = shape_of(plan, step, rows);
    const Execution execution = execution_of(block, step.device);
    ProbedStep& each =
        probed.emplace_back(ProbedStep{index, step.device, linked_plan(shape, execution)});
    each.launch.schedule = make_schedule(shape, each.plan);
    std::ranges::transform(step.products, each.launch.roles.begin(),
                           [&](const Product& product) { return role_of(plan, product); });
    if (has_row_pass(plan, step)) each.skipped_records = row_pass_records(each.launch.schedule);
    each.records.resize(each.skipped_records + record_count({&each.launch.schedule, 1}));
    each.on_device = Buffer(execution.device, each.records.size() * sizeof(TaskRecord));
    each.on_device.fill(0);
  }
  return probed;
}

Timeline collect_timeline(const DeviceSet& devices, std::vector<ProbedStep>& probed) {
  std::vector<DeviceTrace> traces;
  for (int device = 0; device < devices.size(); ++device) {
    std::vector<RecordedLaunch> launches;
    for (ProbedStep& step : probed) {
      if (step.device != device) continue;
      step.on_device.download(step.records.data(), step.on_device.bytes());
      launches.emplace_back(step.launch).records =
          std::span(step.records).subspan(step.skipped_records);
    }
    traces.push_back({devices.name(device), make_trace(launches)});
  }
  return make_timeline(std::move(traces), devices.kind() != DeviceSet::Kind::kGpu);
}

}  // namespace

TracedDevices trace_parallel_call(const ParallelProblem& problem, Strategy strategy) {
  Options options = options_to_trace(problem);
  options.kernel = problem.options.kernel;  // Only one kernel links devices.
  require_tasks(strategy, "");
  const DeviceSet& devices = problem.device_sets.front();
  const std::int64_t tokens = problem.tokens.front();

  Progress progress(3);
  progress.step("building the block");
  const BlockSpec spec = problem.spec(problem.models.front(), tokens);
  RandomBlock data(problem.device, spec);
  const Timer timer(problem.device);
  Testbed whole(data, timer, tokens);
  ParallelTestbed testbed(
      data, timer,
      {.devices = devices.members, .strategy = strategy, .max_tokens = tokens, .options = options});
  TracedDevices call{.trial = {.dtype = problem.dtype,
                               .tokens = tokens,
                               .route = {problem.device.is_cpu() ? "cpu" : "hopper"},
                               .error_limit = whole.error_limit()},
                     .ran_as = choice_at(testbed.block(), tokens).strategy,
                     .fallback_reason = testbed.block().fallback_reason()};
  require_tasks(call.ran_as,
                call.fallback_reason.empty() ? "it was fastest" : call.fallback_reason);

  progress.step("timing");
  std::vector<ProbedStep> probed = probe_fused_steps(testbed.block(), tokens);
  ParallelOverrides overrides;
  for (const ProbedStep& step : probed) {
    // Each call overwrites the records of the one before.
    overrides.steps[step.index] = {step.plan,
                                   Probe{static_cast<TaskRecord*>(step.on_device.data())}};
    call.steps.push_back({step.device, describe(step.plan)});
  }
  const std::array recordings{testbed.record(tokens), testbed.record(tokens, overrides)};
  check();
  const std::vector<double> latencies_us = compare(recordings, {.limit_s = 1});
  call.trial.latency_us = latencies_us[0];
  call.traced_latency_us = latencies_us[1];

  progress.step("tracing");
  call.trial.error = testbed.error_of(recordings[1], whole, kRunUpUs);
  call.timeline = collect_timeline(devices, probed);
  return call;
}

}  // namespace tilepipe::cli
