#include "parallel/linked_launch.hpp"

#include <utility>

#include "api/backends.hpp"
#include "api/plan_cache.hpp"
#include "core/refuse.hpp"

#include "cuda/gpu.hpp"

namespace tilepipe {

std::size_t linked_workspace_size(const ChainShape& shape, bool has_row_pass) {
  Arena arena;
  if (has_row_pass)
    take_row_pass(arena, {nullptr, shape.tokens, shape.layers().front().inputs}, Precision::kFp8);
  bind_workspace(Chain{}, shape, arena);
  return arena.bytes_needed();
}

Plan linked_plan(const ChainShape& shape, const Execution& execution) {
  const std::string_view name = execution.device.is_cpu()
                                    ? std::string_view("CPU")
                                    : gpu::properties(execution.device.gpu).name;
  return cached_plan(shape, name, planned_sms(execution), /*pipelined=*/true);
}

void run_linked(LinkedLaunch launch, const Execution& execution, const Overrides& overrides) {
  const std::string_view operation = launch.chain.operation;
  if (overrides.plan) {
    if (const auto flaw = find_flaw(*overrides.plan, launch.shape)) refuse(operation, "{}", *flaw);
  }
  Arena arena(execution.workspace.data);
  RowNorm pass;
  if (launch.has_row_pass) {
    pass = take_row_pass(arena, std::exchange(launch.links.stages[0].input, {}).values,
                         Precision::kFp8);
    launch.chain.x = pass.target;
  }
  BoundChain bound = bind_workspace(launch.chain, launch.shape, arena);
  bound.links = &launch.links;
  bound.x_scales = pass.scales;
  if (arena.bytes_needed() > execution.workspace.bytes) {
    refuse(operation, "a fused step needs {} bytes of workspace, but has {}", arena.bytes_needed(),
           execution.workspace.bytes);
  }
  const Plan plan = overrides.plan ? *overrides.plan : linked_plan(launch.shape, execution);
  LaunchRequest request{bound,
                        make_schedule(launch.shape, plan),
                        execution,
                        overrides.probe,
                        overrides.workers,
                        overrides.epoch};
  if (launch.has_row_pass) request.norm = make_norm_schedule(pass, request.schedule);
  tilepipe::launch(request);
}

}  // namespace tilepipe
