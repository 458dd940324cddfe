#include "plan/planner.hpp"

namespace tilepipe {

Plan choose_plan(const ChainShape& shape, const Machine& machine, bool /*pipelined*/) {
  Plan plan{.stage_count = shape.layer_count};
  for (int index = 0; index < shape.layer_count; ++index) {
    const LayerShape& layer = shape.layers()[index];
    const std::int64_t across =
        ceil_div<std::int64_t>(machine.sms, ceil_div(shape.tokens, kTileRows));
    plan.stages[index].tile_width = static_cast<int>(smaller(
        round_up(ceil_div(layer.weight_rows(), across), tile_width_step(layer)), kMaxTileWidth));
  }
  return plan;
}

std::vector<Plan> candidate_plans(const ChainShape& shape, const Machine& machine, int /*count*/) {
  return {choose_plan(shape, machine, true)};
}

}  // namespace tilepipe
