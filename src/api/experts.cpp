#include "api/backends.hpp"
#include "api/ragged.hpp"
#include "core/refuse.hpp"
#include "core/view.hpp"
#include "cuda/gpu.hpp"
#include "plan/portable_planner.hpp"
#include "plan/ragged_planner.hpp"
#include "tune/cache.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/backend.hpp"
#endif

namespace tilepipe {
namespace {

bool has_no_slots(const Experts& experts) {
  return experts.count == 0 || experts.top_k() == 0;
}

void validate_for_experts(const Execution& execution) {
  validate("moe", execution.options);
  if (execution.device.is_cpu()) return;
  if (execution.options.kernel == Kernel::kCublasLt) {
    refuse("moe", "kernel is 'cublaslt', which cannot follow a routing that lies on the GPU");
  }
  require_own_kernel("moe", execution);
}

/// A call, and where everything lies in its workspace.
struct PreparedExperts {
  PreparedExperts(const Experts& experts, const Execution& execution, void* workspace)
      : arena(workspace),
        staged(stage_operands(experts, takes_quantized(execution), arena)),
        shape(shape_of(staged.experts)) {
    const std::int64_t rows = most_sorted_rows(shape);
    for (int layer = 0; layer < 2; ++layer) {
      const LayerShape& sizes = shape.chain.layers()[layer];
      bound.outputs[layer] =
          arena.take_matrix(rows, sizes.outputs, sizes.quantizes_output ? 1 : kElementBytes);
      if (sizes.quantizes_output)
        bound.output_scales[layer] = take_token_scales(arena, rows, sizes.outputs);
    }
    if (staged.norm) bound.x_scales = staged.norm->scales;
    // With fewer tokens, tiles are lower and there may be more of them.
    const std::int64_t tiles =
        std::min<std::int64_t>(shape.experts, shape.slots()) + shape.slots() / kExpertRowStep;
    const int blocks = route_blocks(shape.slots());
    routing = {take<int>(1), take<TileGroup>(tiles), take<int>(rows),
               take<SlotPlace>(shape.slots()), take<int>(blocks > 1 ? blocks * shape.experts : 0)};
  }

  template <typename T>
  T* take(std::int64_t count) {
    return static_cast<T*>(arena.take(count * sizeof(T)));
  }

  Arena arena;
  StagedExperts staged;
  ExpertShape shape;
  BoundChain bound{staged.experts.chain, shape.chain, {}, nullptr};
  Routing routing = {};
};

Route choose_route(const PreparedExperts& call, const Execution& execution) {
  const int sms = planned_sms(execution);
  if (execution.device.is_cpu()) return {"cpu", choose_plan(call.shape, sms)};
  // A winner was measured pipelined and on the whole GPU.
  const gpu::Properties& card = gpu::properties(execution.device.gpu);
  if (execution.options.pipelined && sms == card.sms) {
    if (const auto winner = find_tuned(card, call.staged.experts.chain.dtype, call.shape,
                                       execution.options.kernel)) {
      return {own_backend(execution), std::get<Plan>(*winner), true};
    }
  }
  const Plan plan = choose_plan(call.shape, sms);
  return {own_backend(execution), runs_portable(execution) ? made_portable(plan) : plan};
}

void sort_slots(const Choices& choices, const ExpertSchedule& schedule,
                const Execution& execution) {
  if (execution.device.is_cpu()) return route(choices, schedule);
#if TILEPIPE_HAS_CUDA
  gpu::route(choices, schedule, execution.device.gpu, execution.stream);
#endif
}

}  // namespace

ExpertShape planned_shape(const Experts& experts) {
  return PreparedExperts(experts, {}, nullptr).shape;
}

std::vector<Plan> candidate_plans(const Experts& experts, const Execution& execution) {
  const std::vector<Plan> plans = candidate_plans(planned_shape(experts), planned_sms(execution));
  return runs_portable(execution) ? made_portable(plans) : plans;
}

Route route_of(const Experts& experts, const Execution& execution) {
  validate_for_experts(execution);
  if (is_empty(experts.chain.out) || has_no_slots(experts)) return {own_backend(execution)};
  return choose_route(PreparedExperts(experts, execution, nullptr), execution);
}

std::size_t workspace_size(const Experts& experts, const Execution& execution) {
  validate_for_experts(execution);
  if (is_empty(experts.chain.out) || has_no_slots(experts)) return 0;
  return PreparedExperts(experts, execution, nullptr).arena.bytes_needed();
}

void run(const Experts& experts, const Execution& execution, const Overrides& overrides) {
  validate_for_experts(execution);
  const Matrix& out = experts.chain.out;
  if (is_empty(out)) return;
  const CallScope scope("moe", execution, overrides);
  if (has_no_slots(experts)) return copy({{nullptr, out.rows, out.columns}, out}, execution);

  const PreparedExperts call(experts, execution, execution.workspace.data);
  validate_workspace(experts, execution.workspace, call.arena.bytes_needed());
  const Plan plan = overrides.plan ? *overrides.plan : *choose_route(call, execution).plan;
  if (const auto flaw = find_flaw(plan, call.shape)) refuse("moe", "{}", *flaw);

  for (const DequantizeArguments& each : call.staged.expansions) dequantize(each, execution);
  for (const Copy& each : call.staged.before) copy(each, execution);
  if (call.staged.norm) normalize(experts.chain.dtype, *call.staged.norm, execution);
  const int stages_per_launch = execution.options.pipelined ? kExpertStages : 1;
  std::optional<Probe> probe = overrides.probe;
  for (int first = 0; first < kExpertStages; first += stages_per_launch) {
    auto [schedule, expert_schedule] = make_schedule(call.shape, plan, first, stages_per_launch);
    expert_schedule.routing = call.routing;
    if (first == 0) sort_slots(experts.choices, expert_schedule, execution);
    const ExpertLaunch ragged{call.staged.experts, expert_schedule};
    launch({.bound = call.bound,
            .schedule = schedule,
            .execution = execution,
            .probe = probe,
            .workers = overrides.workers,
            .epoch = first == 0 ? overrides.epoch : std::nullopt,
            .experts = &ragged});
    if (probe) probe = probe->after(schedule.ticket_count, plan.cluster_size, stages_per_launch);
  }
  if (call.staged.after) copy(*call.staged.after, execution);
}

std::size_t workspace_size(const MoeArguments& arguments, const Execution& execution) {
  return workspace_size(make_experts(arguments), execution);
}

void moe(const MoeArguments& arguments, const Execution& execution) {
  run(make_experts(arguments), execution);
}

}  // namespace tilepipe
