#include "plan/ragged_planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "plan/plan_space.hpp"
#include "plan/ragged_schedule.hpp"

namespace tilepipe {
namespace {

// Below this many tokens for each weight, DRAM is the limit and a wide tile saves nothing.
constexpr double kDramBoundRows = 32;
// Above this, hardly any expert is limited by DRAM, and mixing them only crowds L2.
constexpr double kMostMixedRows = 512;
constexpr double kMaxRaggedTasks = 0x1p30;

/// A stage's work as the rules see it.
struct RaggedLoad {
  double rows_per_weight;
  double row_tiles;
};

/// As if every token drew its experts evenly.
RaggedLoad expected_load(const ExpertShape& shape) {
  const double share = std::min(1.0, static_cast<double>(shape.top_k) / shape.experts);
  const double used =
      shape.experts * (1 - std::pow(1 - share, static_cast<double>(shape.chain.tokens)));
  const double rows = std::round(static_cast<double>(shape.slots()) / used);
  return {rows, used * std::ceil(rows / kTileRows)};
}

/// With few tokens a cluster has next to nothing to share.
Plan ragged_layout(const ChainShape& tile, int sms, double rows_per_weight) {
  return {.cluster_size = sms > 1 && rows_per_weight >= kDramBoundRows ? 2 : 1,
          .stage_count = tile.layer_count,
          .token_width = tile.precision() == Precision::kMxfp8 ? widest_token_tile(tile) : 0};
}

StagePlan ragged_stage(int width, const ChainShape& tile, int layer, double rows_per_weight) {
  // Its settings are those of a dense layer with as many tokens, if the tile's height is the same.
  ChainShape dense = tile;
  if (tile.tokens == kTileRows)
    dense.tokens = std::max<std::int64_t>(kTileRows, std::llround(rows_per_weight));
  StagePlan stage = with_settings({.tile_width = width}, Plan{}, dense, dense.layers()[layer]);
  stage.waiting_window_kib = 0;  // Only a chain's kernel has it.
  // With skewed routing, several tiles read one weight well before the average says so.
  stage.stream_weights = rows_per_weight < kDramBoundRows;
  stage.mixes_experts = tile.layer_count > 1 && rows_per_weight >= 2 * kDramBoundRows &&
                        rows_per_weight <= kMostMixedRows;
  // A slot has room for a full token tile, which leaves the weights little enough.
  if (tile.tokens == kTileRows) stage.window_kib = StagePlan().window_kib;
  return stage;
}

/// The widest tile that still gives most SMs one. `tiles(width)` counts them.
template <typename Tiles>
int ragged_width(const LayerShape& layer, double rows_per_weight, int sms, Tiles tiles) {
  const bool starts_narrow =
      rows_per_weight < kDramBoundRows || !allows_width(layer, kMaxTileWidth);
  int width = starts_narrow ? std::max(kTileRows, tile_width_step(layer)) : kMaxTileWidth;
  while (width > tile_width_step(layer) &&
         (tiles(width) < 0.7 * sms || layer.weight_rows() <= width))
    width /= 2;
  return width;
}

std::optional<std::string> find_ragged_flaw(const Plan& plan, const ChainShape& tile,
                                            double row_tiles) {
  if (auto flaw = find_flaw(plan, tile)) return flaw;
  double tasks = 0;
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    if (stage.splits != 1 || stage.finisher_lead != 0 || stage.group_rows > 1024) {
      return fmt::format(
          "in stage {}, splits is {} and group_rows {}, but K cannot be split here and a group has "
          "at most 1024 token tiles",
          index, stage.splits, stage.group_rows);
    }
    const LayerShape& layer = tile.layers()[index];
    tasks += row_tiles * static_cast<double>(ceil_div(layer.outputs, tile_columns(stage, layer)));
  }
  if (tasks > kMaxRaggedTasks)
    return fmt::format("the plan may have over {} tasks", kMaxRaggedTasks);
  return std::nullopt;
}

}  // namespace

Plan choose_plan(const ExpertShape& shape, int sms) {
  const ChainShape tile = tile_shape(shape);
  const RaggedLoad load = expected_load(shape);
  Plan plan = ragged_layout(tile, sms, load.rows_per_weight);
  for (int index = 0; index < tile.layer_count; ++index) {
    const LayerShape& layer = tile.layers()[index];
    const int width = ragged_width(layer, load.rows_per_weight, sms, [&](int each) {
      return load.row_tiles * static_cast<double>(ceil_div(layer.weight_rows(), each));
    });
    plan.stages[index] = ragged_stage(width, tile, index, load.rows_per_weight);
  }
  return plan;
}

Plan choose_plan(std::span<const ChainShape> groups, int sms) {
  const ChainShape tile = tile_shape(groups);
  double rows = 0;
  for (const ChainShape& group : groups)
    rows += static_cast<double>(group.tokens) / static_cast<double>(groups.size());
  const int width = ragged_width(tile.layers()[0], rows, sms, [&](int each) {
    double tiles = 0;
    for (const ChainShape& group : groups) {
      tiles += static_cast<double>(ceil_div(group.tokens, kTileRows) *
                                   ceil_div(group.layers()[0].outputs, each));
    }
    return tiles;
  });
  Plan plan = ragged_layout(tile, sms, rows);
  plan.stages[0] = ragged_stage(width, tile, 0, rows);
  return plan;
}

std::vector<Plan> candidate_plans(const ExpertShape& shape, int sms) {
  const ChainShape tile = tile_shape(shape);
  std::vector<Plan> plans{choose_plan(shape, sms)};
  const auto add = [&](const Plan& plan) {
    if (!find_flaw(plan, shape) && std::ranges::count(plans, plan) == 0) plans.push_back(plan);
  };
  for (const Plan& variant : setting_variants(plans.front(), tile)) add(variant);
  Plan mixed = plans.front();
  for (int index = 0; index < mixed.stage_count; ++index) mixed.stages[index].mixes_experts ^= true;
  add(mixed);
  const double rows = expected_load(shape).rows_per_weight;
  for (int first = kBlockK; first <= kMaxTileWidth; first += kBlockK) {
    for (int second = kBlockK; second <= kMaxTileWidth; second += kBlockK) {
      Plan plan = ragged_layout(tile, sms, rows);
      plan.stages = {ragged_stage(first, tile, 0, rows), ragged_stage(second, tile, 1, rows)};
      add(plan);
    }
  }
  return plans;
}

std::optional<std::string> find_flaw(const Plan& plan, const ExpertShape& shape) {
  return find_ragged_flaw(plan, tile_shape(shape), static_cast<double>(most_row_tiles(shape)));
}

std::optional<std::string> find_flaw(const Plan& plan, std::span<const ChainShape> groups) {
  double row_tiles = 0;
  for (const ChainShape& group : groups)
    row_tiles += static_cast<double>(ceil_div(group.tokens, kTileRows));
  return find_ragged_flaw(plan, tile_shape(groups), row_tiles);
}

}  // namespace tilepipe
