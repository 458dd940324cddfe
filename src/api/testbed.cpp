#include "api/testbed.hpp"

#include <algorithm>

#include "api/dispatch.hpp"

namespace tilepipe {
namespace {

std::size_t workspace_for_either_route(Device device, const Chain& chain) {
  const std::size_t bytes = workspace_size(chain, {.device = device});
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (!device.is_cpu() && !chain.layers().front().scales)
      return std::max(bytes, gpu::cublaslt_workspace_size(chain));
  }
  return bytes;
}

void run_forced(const Chain& chain, const Execution& execution, const Tuned& forced) {
  if (const auto* plan = std::get_if<Plan>(&forced)) return run(chain, execution, {.plan = *plan});
  if constexpr (TILEPIPE_HAS_CUDA) {
    // A random block needs no staging.
    gpu::run_cublaslt(chain, execution, std::get<gpu::CublasLtChoice>(forced));
  }
}

}  // namespace

Testbed::Testbed(RandomBlock& block, const Timer& timer, std::int64_t tokens)
    : block_(block),
      timer_(timer),
      weight_sets_(block.weight_sets(tokens)),
      chain_(block.chain(weight_sets_ - 1, tokens)),
      reference_(block.device(), chain_),
      workspaces_{Buffer(block.device(), workspace_for_either_route(block.device(), chain_))} {}

Recording Testbed::record(const Options& options, const std::optional<Tuned>& forced) {
  return record_calls(options, [forced](const Chain& chain, const Execution& execution) {
    forced ? run_forced(chain, execution, *forced) : run(chain, execution);
  });
}

Recording Testbed::record_probed(const Options& options, const Plan& plan, const Probe& probe) {
  return record_calls(options, [plan, probe](const Chain& chain, const Execution& execution) {
    run(chain, execution, {.plan = plan, .probe = probe});
  });
}

Recording Testbed::record_calls(const Options& options, const Call& call) {
  const std::size_t bytes = workspace_size(chain_, {.device = block_.device(), .options = options});
  if (bytes > workspaces_.back().bytes()) workspaces_.emplace_back(block_.device(), bytes);
  const Workspace workspace{workspaces_.back().data(), workspaces_.back().bytes()};
  return timer_.record(weight_sets_, [this, options, call, workspace](CUstream_st* stream,
                                                                      int weight_set) {
    call(block_.chain(weight_set, chain_.x.rows), {block_.device(), stream, workspace, options});
  });
}

double Testbed::error_of(const Recording& recording, double duration_us) {
  block_.poison_output();
  for (Buffer& workspace : workspaces_) workspace.fill(0xFF);
  recording(duration_us);
  return reference_.error();
}

}  // namespace tilepipe
