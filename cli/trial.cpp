#include "trial.hpp"

#include <fmt/format.h>

#include <cmath>

#include "api/mixed_chain.hpp"
#include "cuda/memory.hpp"
#include "report.hpp"
#include "tune/reference.hpp"
#include "tune/timing.hpp"

namespace tilepipe::cli {

Trial run_trial(const Problem& problem, std::span<const Chain> chains, Progress& progress) {
  const Chain& chain = chains.front();
  Execution execution{.device = problem.device, .options = problem.options};
  Trial trial{.dtype = chain.dtype,
              .tokens = chain.x.rows,
              .route = route_of(chain, execution),
              .error_limit = error_limit(shape_of(chain))};
  if (trial.tokens == 0) return trial;

  const Buffer workspace(problem.device, workspace_size(chain, execution));
  execution.workspace = {workspace.data(), workspace.bytes()};

  progress.step("computing the FP32 reference");
  const SpotCheck spot_check(problem.device, chain);
  progress.step(fmt::format("running on {}", device_name(problem.device)));
  trial.dequantizes = dequantizes(chain, execution);
  run(chain, execution);
  check();
  trial.error = spot_check.error();
  trial.error_limit = spot_check.limit();

  progress.step("timing");
  const auto call = [&](CUstream_st* stream, int weight_set) {
    Execution on_stream = execution;
    on_stream.stream = stream;
    run(chains[weight_set], on_stream);
  };
  trial.latency_us = time_us(problem.device, static_cast<int>(chains.size()), call, {.limit_s = 1});
  check();
  return trial;
}

Trial run_trial(const Problem& problem, DType dtype, ExpertTestbed& testbed, Progress& progress) {
  Trial trial{.dtype = dtype,
              .tokens = testbed.shape().chain.tokens,
              .route = testbed.route(problem.options),
              .error_limit = testbed.error_limit(),
              .dequantizes = testbed.dequantizes()};
  if (trial.tokens == 0) return trial;

  progress.step(fmt::format("running on {}", device_name(problem.device)));
  const Recording recording = testbed.record(problem.options);
  trial.error = testbed.error_of(recording);
  check();
  progress.step("timing");
  trial.latency_us = compare({&recording, 1}, {.limit_s = 1}).front();
  check();
  return trial;
}

std::string describe_backend(std::string_view backend, bool tuned, bool dequantizes) {
  return fmt::format("{}{}{}", backend, tuned ? ", tuned" : "",
                     dequantizes ? ", dequantising" : "");
}

std::string describe_error(const Trial& trial) {
  return fmt::format("{:.2e} against FP32 (limit {:.1e}): {}", trial.error, trial.error_limit,
                     trial.passed() ? "ok" : "FAILED");
}

std::string explain_failure(const Trial& trial) {
  if (std::isfinite(trial.error)) {
    return fmt::format("the error against FP32 is {:.2e}, over the limit of {:.1e}", trial.error,
                       trial.error_limit);
  }
  return fmt::format(
      "the result holds NaN or infinity{}",
      trial.dtype == DType::kFloat16 ? "; if fp16 overflowed, try --dtype bf16" : "");
}

nlohmann::ordered_json to_json(const Trial& trial) {
  return {{"tokens", trial.tokens},
          {"dtype", name(trial.dtype)},
          {"backend", trial.route.backend},
          {"plan", trial.route.plan ? Json(describe(*trial.route.plan)) : Json()},
          {"tuned", trial.route.tuned},
          {"dequantizes", trial.dequantizes},
          {"relative_error", trial.error},
          {"error_limit", trial.error_limit},
          {"passed", trial.passed()},
          {"latency_us", trial.latency_us}};
}

}  // namespace tilepipe::cli
