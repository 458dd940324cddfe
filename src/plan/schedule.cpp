#include "plan/schedule.hpp"

#include <bit>

namespace tilepipe {
namespace {

int tickets_in_band(int rows, const StageSchedule& stage, int cluster_size) {
  if (stage.plan.pairing == Pairing::kSharedWeights && stage.column_tiles % cluster_size == 1) {
    return rows * (stage.column_tiles / cluster_size) + ceil_div(rows, cluster_size);
  }
  return rows * ceil_div(stage.column_tiles, cluster_size);
}

}  // namespace

Schedule make_schedule(const ChainShape& shape, const Plan& plan, int first_layer,
                       int layer_count) {
  Schedule schedule{};
  schedule.tokens = static_cast<int>(shape.tokens);
  schedule.tile_tokens = plan.tile_tokens();
  schedule.row_tiles = ceil_div(schedule.tokens, schedule.tile_tokens);
  schedule.cluster_size = plan.cluster_size;
  schedule.cluster_shift = std::countr_zero(static_cast<unsigned>(plan.cluster_size));
  schedule.token_box_rows = token_box_rows(plan, shape.tokens);
  schedule.partial_rows = partial_rows(plan, shape.tokens);
  schedule.is_swapped = plan.is_swapped();
  schedule.main_loop = shape.main_loop();
  schedule.block_k = block_k(schedule.main_loop);
  schedule.token_row_bytes = token_row_bytes(schedule.main_loop);
  schedule.first_layer = first_layer;
  schedule.stage_count = layer_count;

  for (int index = 0; index < layer_count; ++index) {
    const LayerShape& layer = shape.layers()[first_layer + index];
    StageSchedule& stage = schedule.stages[index];
    stage.plan = plan.stages[first_layer + index];
    stage.outputs = static_cast<int>(layer.outputs);
    stage.tile_columns = {tile_columns(stage.plan, layer)};
    stage.column_tiles = ceil_div(stage.outputs, stage.tile_columns.value);
    stage.strips = {ceil_div(stage.column_tiles, plan.cluster_size)};
    stage.flags_per_row = stage.column_tiles;
    stage.product_width = product_width(plan, stage.plan);
    stage.k_blocks = static_cast<int>(k_blocks(layer));
    stage.quantizes_output = layer.quantizes_output;
    stage.splits = {stage.plan.splits};

    const int band_rows = smaller(stage.plan.band_tiles, schedule.row_tiles);
    const int left_rows = schedule.row_tiles % band_rows;
    stage.strip_tickets = {band_rows};
    stage.last_strip_tickets = {left_rows == 0 ? band_rows : left_rows};
    stage.band_tickets = {tickets_in_band(band_rows, stage, plan.cluster_size)};
    stage.split_tickets = {schedule.row_tiles / band_rows * stage.band_tickets.value +
                           tickets_in_band(left_rows, stage, plan.cluster_size)};
    stage.first_ticket = schedule.ticket_count;
    schedule.ticket_count += stage.split_tickets.value * stage.plan.splits;

    const int tiles = schedule.row_tiles * stage.column_tiles;
    const int partials = tiles * (stage.plan.splits - 1);
    stage.first_partial_flag = schedule.flag_count;
    stage.first_tile_flag = stage.first_partial_flag + partials;
    stage.has_tile_flags = index + 1 < layer_count && !layer.has_outlets;
    schedule.flag_count = stage.first_tile_flag + (stage.has_tile_flags ? tiles : 0);
    stage.first_partial_float = schedule.partial_floats;
    schedule.partial_floats += partials * schedule.partial_rows * stage.product_width;
  }
  return schedule;
}

}  // namespace tilepipe
