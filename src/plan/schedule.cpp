#include "plan/schedule.hpp"

namespace tilepipe {
namespace {

int tickets_in_group(int rows, const StageSchedule& stage, int cluster_size) {
  if (cluster_size == 2 && stage.plan.pairing == Pairing::kSharedWeights) {
    return rows * (stage.column_tiles / 2) + (stage.column_tiles % 2) * ceil_div(rows, 2);
  }
  return rows * ceil_div(stage.column_tiles, cluster_size);
}

}  // namespace

Schedule make_schedule(const ChainShape& shape, const Plan& plan, int first_layer,
                       int layer_count) {
  Schedule schedule{};
  schedule.tokens = static_cast<int>(shape.tokens);
  schedule.row_tiles = ceil_div(schedule.tokens, kTileRows);
  schedule.cluster_size = plan.cluster_size;
  schedule.partial_rows = round_up(smaller(schedule.tokens, kTileRows), kWarpRows);
  schedule.first_layer = first_layer;
  schedule.stage_count = layer_count;

  for (int index = 0; index < layer_count; ++index) {
    const LayerShape& layer = shape.layers()[first_layer + index];
    StageSchedule& stage = schedule.stages[index];
    stage.plan = plan.stages[first_layer + index];
    stage.outputs = static_cast<int>(layer.outputs);
    stage.tile_columns = tile_columns(stage.plan, layer);
    stage.column_tiles = ceil_div(stage.outputs, stage.tile_columns);
    stage.k_blocks = ceil_div(static_cast<int>(layer.inputs), kBlockK);

    const int group_rows = smaller(stage.plan.group_rows, round_up(schedule.row_tiles, 2));
    stage.plan.group_rows = group_rows;
    stage.group_tickets = tickets_in_group(group_rows, stage, plan.cluster_size);
    stage.split_tickets =
        schedule.row_tiles / group_rows * stage.group_tickets +
        tickets_in_group(schedule.row_tiles % group_rows, stage, plan.cluster_size);
    stage.first_ticket = schedule.ticket_count;
    schedule.ticket_count += stage.split_tickets * stage.plan.splits;

    const int tiles = schedule.row_tiles * stage.column_tiles;
    const int partials = tiles * (stage.plan.splits - 1);
    stage.first_partial_flag = schedule.flag_count;
    stage.first_tile_flag = stage.first_partial_flag + partials;
    schedule.flag_count = stage.first_tile_flag + (index + 1 < layer_count ? tiles : 0);
    stage.first_partial_float = schedule.partial_floats;
    schedule.partial_floats += partials * schedule.partial_rows * stage.plan.tile_width;
  }
  return schedule;
}

}  // namespace tilepipe
