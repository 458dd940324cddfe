#include "traced_call.hpp"

#include <algorithm>
#include <array>

#include "api/mixed_chain.hpp"
#include "api/testbed.hpp"
#include "bench_suite.hpp"
#include "cuda/gpu.hpp"
#include "expert_problem.hpp"
#include "plan/norm_schedule.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::cli {
namespace {

TracedCall trace_experts(const Problem& problem, const Options& options, Progress& progress) {
  const std::int64_t tokens = problem.tokens.front();
  ExpertTestbed testbed(
      random_experts(problem.device, expert_spec_of(problem.models.front(), problem.dtype, tokens)),
      options);
  progress.step("timing");
  const ProbedRecording probed = testbed.record_probed(options);
  const std::array recordings{testbed.record(options), probed.recording};
  const std::vector<double> latencies_us = compare(recordings, {.limit_s = 1});

  progress.step("tracing");
  const double error = testbed.error_of(probed.recording, kRunUpUs);
  check();
  return {{problem.dtype, tokens, testbed.route(options), error, testbed.error_limit(),
           latencies_us[0], testbed.dequantizes()},
          latencies_us[1],
          testbed.trace(options, probed.records())};
}

}  // namespace

Options options_to_trace(const Problem& problem) {
  if (problem.tokens.front() == 0) {
    throw InvalidArgument("--tokens is 0, but a trace needs at least one token");
  }
  Options options = problem.options;
  if (options.kernel == Kernel::kCublasLt) {
    throw InvalidArgument("--kernel is 'cublaslt', but only tilepipe's own tasks can be traced");
  }
  options.kernel = own_kernel_of(problem);
  return options;
}

Kernel own_kernel_of(const Problem& problem) {
  const Kernel asked = problem.options.kernel;
  if (problem.device.is_cpu() || asked == Kernel::kHopper) return asked;
  return gpu::own_kernel(gpu::properties(problem.device.gpu), asked);
}

std::size_t row_pass_records(const Schedule& launch) {
  return static_cast<std::size_t>(make_norm_schedule({}, launch).ticket_count) *
         launch.cluster_size;
}

int usable_workers(const Problem& problem) {
  if (problem.device.is_cpu()) return 1;
  const int sms = gpu::properties(problem.device.gpu).sms;
  return std::min(sms, problem.options.max_sms.value_or(sms));
}

TracedCall trace_call(const Problem& problem) {
  const Options options = options_to_trace(problem);
  const std::int64_t tokens = problem.tokens.front();

  Progress progress(3);
  progress.step("making random data");
  if (problem.models.front().has_experts()) return trace_experts(problem, options, progress);
  RandomBlock block(problem.device, spec_of(problem.models.front(), problem.dtype, tokens));
  const Timer timer(problem.device);
  Testbed testbed(block, timer, tokens);
  const Execution execution{.device = problem.device, .options = options};
  const ChainShape shape = planned_shape(testbed.chain(), execution);
  const Route route = route_of(testbed.chain(), execution);
  const std::vector<Schedule> launches = launches_of(shape, route.plan.value(), options.pipelined);

  progress.step("timing");
  const std::size_t skipped =
      shape.precision() == Precision::kFp8 ? row_pass_records(launches.front()) : 0;
  std::vector<TaskRecord> records(skipped + record_count(launches));
  Buffer on_device(problem.device, records.size() * sizeof(TaskRecord));
  on_device.fill(0);
  // Each call overwrites the records of the one before.
  const Probe probe{.records = static_cast<TaskRecord*>(on_device.data())};
  const std::array recordings{testbed.record(options),
                              testbed.record_probed(options, *route.plan, probe)};
  const std::vector<double> latencies_us = compare(recordings, {.limit_s = 1});

  progress.step("tracing");
  const double error = testbed.error_of(recordings[1], kRunUpUs);
  check();
  on_device.download(records.data(), on_device.bytes());
  return {{problem.dtype, tokens, route, error, testbed.error_limit(), latencies_us[0],
           dequantizes(testbed.chain(), execution)},
          latencies_us[1],
          make_trace(launches, std::span(records).subspan(skipped))};
}

}  // namespace tilepipe::cli
