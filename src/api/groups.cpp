#include <algorithm>

#include "api/backends.hpp"
#include "api/ragged.hpp"
#include "core/refuse.hpp"
#include "core/view.hpp"
#include "plan/portable_planner.hpp"
#include "plan/ragged_planner.hpp"

namespace tilepipe {
namespace {

constexpr std::string_view kGroupedGemm = "grouped_gemm";

/// Then each group is a call of its own.
bool runs_one_by_one(const Execution& execution) {
  validate(kGroupedGemm, execution.options);
  if (execution.device.is_cpu()) return false;
  if (execution.options.kernel == Kernel::kCublasLt) return true;
  require_own_kernel(kGroupedGemm, execution);
  return false;
}

Plan plan_groups(std::span<const ChainShape> shapes, const Execution& execution) {
  const Plan plan = choose_plan(shapes, planned_sms(execution));
  return runs_portable(execution) ? made_portable(plan) : plan;
}

/// The groups that have an output, in the order in which they run.
struct PreparedGroups {
  PreparedGroups(std::span<const Chain> groups, void* workspace) : arena(workspace) {
    std::vector<const Chain*> order;
    for (const Chain& group : groups) {
      if (!is_empty(group.out)) order.push_back(&group);
    }
    // Short tiles at the end let the SMs finish together.
    std::ranges::stable_sort(order, std::greater(),
                             [](const Chain* group) { return group->x.columns; });
    for (const Chain* group : order) {
      Chain wide = *group;
      expand(wide.layers().front(), wide.dtype, arena, expansions);
      const StagedChain staged = stage_operands(wide, arena);
      chains.push_back(staged.chain);
      shapes.push_back(shape_of(staged.chain));
      before.insert(before.end(), staged.before.begin(), staged.before.end());
      if (staged.after) after.push_back(*staged.after);
    }
  }

  [[nodiscard]] std::span<const ChainShape> launch_from(std::size_t first) const {
    return std::span(shapes).subspan(first,
                                     std::min<std::size_t>(kMaxGroups, shapes.size() - first));
  }

  Arena arena;
  std::vector<Chain> chains;
  std::vector<ChainShape> shapes;
  Expansions expansions;
  std::vector<Copy> before;
  std::vector<Copy> after;
};

}  // namespace

Route route_of(std::span<const Chain> groups, const Execution& execution) {
  if (runs_one_by_one(execution)) return {"cublaslt"};
  const PreparedGroups call(groups, nullptr);
  Route route{own_backend(execution)};
  if (!call.shapes.empty()) route.plan = plan_groups(call.launch_from(0), execution);
  return route;
}

std::size_t workspace_size(std::span<const Chain> groups, const Execution& execution) {
  if (!runs_one_by_one(execution)) return PreparedGroups(groups, nullptr).arena.bytes_needed();
  std::size_t bytes = 0;
  for (const Chain& group : groups) bytes = std::max(bytes, workspace_size(group, execution));
  return bytes;
}

void run(std::span<const Chain> groups, const Execution& execution, const Overrides& overrides) {
  if (runs_one_by_one(execution)) {
    const std::size_t bytes = workspace_size(groups, execution);
    for (const Chain& group : groups) validate_workspace(group, execution.workspace, bytes);
    for (const Chain& group : groups) run(group, execution);
    return;
  }
  const CallScope scope(kGroupedGemm, execution, overrides);
  const PreparedGroups call(groups, execution.workspace.data);
  for (const Chain& group : groups)
    validate_workspace(group, execution.workspace, call.arena.bytes_needed());
  std::vector<Plan> plans;
  for (std::size_t first = 0; first < call.shapes.size(); first += kMaxGroups) {
    const auto shapes = call.launch_from(first);
    plans.push_back(overrides.plan ? *overrides.plan : plan_groups(shapes, execution));
    if (const auto flaw = find_flaw(plans.back(), shapes)) refuse(kGroupedGemm, "{}", *flaw);
  }

  for (const DequantizeArguments& each : call.expansions) dequantize(each, execution);
  for (const Copy& each : call.before) copy(each, execution);
  std::optional<Probe> probe = overrides.probe;
  for (std::size_t first = 0; first < call.shapes.size(); first += kMaxGroups) {
    const auto shapes = call.launch_from(first);
    const auto [schedule, problems] = make_schedule(shapes, plans[first / kMaxGroups]);
    const GroupLaunch ragged{std::span(call.chains).subspan(first, shapes.size()), problems};
    const BoundChain bound{ragged.chains.front(), shapes.front(), {}, nullptr};
    launch({.bound = bound,
            .schedule = schedule,
            .execution = execution,
            .probe = probe,
            .workers = overrides.workers,
            .epoch = first == 0 ? overrides.epoch : std::nullopt,
            .groups = &ragged});
    if (probe) probe = probe->after(schedule.ticket_count, schedule.cluster_size, 0);
  }
  for (const Copy& each : call.after) copy(each, execution);
}

std::size_t workspace_size(const GroupedGemmArguments& arguments, const Execution& execution) {
  return workspace_size(make_groups(arguments), execution);
}

void grouped_gemm(const GroupedGemmArguments& arguments, const Execution& execution) {
  run(make_groups(arguments), execution);
}

}  // namespace tilepipe
