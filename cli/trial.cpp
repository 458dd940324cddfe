#include "trial.hpp"

#include <fmt/format.h>

#include "cuda/memory.hpp"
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
  run(chain, execution);
  check();
  trial.error = spot_check.error();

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

}  // namespace tilepipe::cli
