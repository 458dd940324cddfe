#include "plan/ragged_schedule.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

namespace tilepipe {
namespace {

// Enough to give every warp of a large GPU something to combine.
constexpr std::int64_t kFewestItems = 1024;

std::int64_t most_used_experts(const ExpertShape& shape) {
  return std::min<std::int64_t>(shape.experts, shape.slots());
}

}  // namespace

ChainShape tile_shape(const ExpertShape& shape) {
  ChainShape tile = shape.chain;
  tile.tokens = std::min(token_box_rows(Plan{}, tile.tokens), widest_token_tile(tile));
  for (LayerShape& layer : tile.layer_storage) layer.link = Link::kTiles;  // For whole chunks.
  return tile;
}

ChainShape tile_shape(std::span<const ChainShape> groups) {
  ChainShape tile{.layer_count = 1};
  LayerShape& layer = tile.layer_storage[0];
  layer.link = Link::kTiles;
  for (const ChainShape& group : groups) {
    tile.tokens = std::max<std::int64_t>(tile.tokens, token_box_rows(Plan{}, group.tokens));
    layer.inputs = std::max(layer.inputs, group.layers()[0].inputs);
    layer.outputs = std::max(layer.outputs, group.layers()[0].outputs);
  }
  return tile;
}

std::int64_t most_row_tiles(const ExpertShape& shape) {
  const std::int64_t used = most_used_experts(shape);
  return used + (shape.slots() - used) / tile_shape(shape).tokens;
}

std::int64_t most_sorted_rows(const ExpertShape& shape) {
  return shape.slots() + (kExpertRowStep - 1) * most_used_experts(shape);
}

std::pair<Schedule, ExpertSchedule> make_schedule(const ExpertShape& shape, const Plan& plan,
                                                  int first_stage, int stage_count) {
  const bool combines = first_stage + stage_count == kExpertStages;
  Schedule schedule =
      make_schedule(tile_shape(shape), plan, first_stage, stage_count - (combines ? 1 : 0));
  ExpertSchedule experts{.routing = {},
                         .tokens = static_cast<int>(shape.chain.tokens),
                         .top_k = shape.top_k,
                         .experts = shape.experts,
                         .tile_rows = schedule.token_box_rows,
                         .band_rows = schedule.token_box_rows * plan.stages[0].band_tiles,
                         .is_busiest_first = plan.stages[0].mixes_experts,
                         .flags_per_tile = 0,
                         .combine_items = 0,
                         .item_columns = 0,
                         .items_per_token = {}};
  if (combines) {
    const std::int64_t outputs = shape.chain.layers()[1].outputs;
    const std::int64_t columns =
        round_up(ceil_div(outputs, ceil_div(kFewestItems, shape.chain.tokens)), kCombineColumnStep);
    experts.item_columns = static_cast<int>(columns);
    experts.items_per_token = {static_cast<int>(ceil_div(outputs, columns))};
    experts.combine_items = experts.tokens * experts.items_per_token.value;
  }
  // A token tile's flags of both stages are adjacent, so those that a launch uses come first.
  for (int index = 0; index < schedule.stage_count; ++index) {
    StageSchedule& stage = schedule.stages[index];
    stage.has_tile_flags = index + 1 < stage_count;
    stage.first_tile_flag = experts.flags_per_tile;
    if (stage.has_tile_flags) experts.flags_per_tile += stage.column_tiles;
  }
  schedule.row_tiles = static_cast<int>(most_row_tiles(shape));
  schedule.ticket_count = ticket_count(schedule, experts, schedule.row_tiles);
  schedule.flag_count = schedule.row_tiles * experts.flags_per_tile;
  for (StageSchedule& stage : schedule.stages) {
    stage.flags_per_row = experts.flags_per_tile;
    stage.first_partial_flag = schedule.flag_count;
  }
  return {schedule, experts};
}

std::pair<Schedule, GroupSchedule> make_schedule(std::span<const ChainShape> groups,
                                                 const Plan& plan) {
  Schedule schedule = make_schedule(tile_shape(groups), plan);
  GroupSchedule problems{};
  schedule.ticket_count = 0;
  for (const ChainShape& group : groups) {
    const LayerShape& layer = group.layers()[0];
    const GroupProblem problem{schedule.ticket_count, static_cast<int>(group.tokens),
                               static_cast<int>(ceil_div(layer.outputs, plan.stages[0].tile_width)),
                               static_cast<int>(k_blocks(layer)), layer.transposed};
    problems.problems[problems.count++] = problem;
    schedule.ticket_count += ceil_div(problem.tokens, schedule.token_box_rows) *
                             ceil_div(problem.column_tiles, plan.cluster_size);
  }
  return {schedule, problems};
}

void route(const Choices& choices, const ExpertSchedule& schedule) {
  const auto for_each_slot = [&](auto visit) {
    for (int token = 0; token < schedule.tokens; ++token) {
      for (int choice = 0; choice < schedule.top_k; ++choice) {
        visit(token, token * schedule.top_k + choice,
              choices.expert(token, choice, schedule.experts));
      }
    }
  };
  std::vector<RasterBand> experts(schedule.experts);
  for_each_slot([&](int /*token*/, int /*slot*/, int expert) {
    if (expert >= 0) ++experts[expert].rows;
  });

  std::vector<int> order(schedule.experts);
  std::iota(order.begin(), order.end(), 0);
  if (schedule.is_busiest_first) {
    std::ranges::stable_sort(order, std::greater(), [&](int index) { return experts[index].rows; });
  }

  const Routing& routing = schedule.routing;
  int rows = 0;
  int tiles = 0;
  for (const int index : order) {
    const RasterBand expert{index, tiles, rows, experts[index].rows};
    for (int tile = 0; tile < ceil_div(expert.rows, schedule.tile_rows); ++tile) {
      routing.bands[tiles++] = band_of(schedule, expert, tile);
    }
    rows += round_up(expert.rows, kExpertRowStep);
    experts[index] = {index, expert.first_tile, expert.first_row, 0};
  }
  *routing.row_tiles = tiles;

  for_each_slot([&](int token, int slot, int index) {
    routing.places[slot] = {-1, -1};
    if (index < 0) return;
    RasterBand& expert = experts[index];
    routing.places[slot] = {expert.first_row + expert.rows,
                            expert.first_tile + expert.rows / schedule.tile_rows};
    routing.token_of_row[expert.first_row + expert.rows++] = token;
  });
}

}  // namespace tilepipe
