#include "plan/workload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "plan/decode_experts.hpp"
#include "plan/ragged_schedule.hpp"

namespace tilepipe {
namespace {

std::optional<std::string> find_ragged_flaw(const Plan& plan, const ChainShape& tile,
                                            std::int64_t token_tiles) {
  if (auto flaw = find_flaw(plan, tile, token_tiles)) return flaw;
  // The count of tiles, and with it of flags, is bounded before a plan is chosen.
  if (plan.is_swapped() && plan.token_width != widest_token_tile(tile)) {
    return fmt::format("token_width is {}, but must be {} here", plan.token_width,
                       widest_token_tile(tile));
  }
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    if (stage.splits != 1 || stage.finisher_lead != 0 || stage.band_tiles > 1024) {
      return fmt::format(
          "in stage {}, splits is {} and group_rows {}, but K cannot be split here and a raster "
          "band has at most 1024 token tiles",
          index, stage.splits, stage.band_tiles);
    }
  }
  return std::nullopt;
}

PlanShape ragged_shape(ChainShape tile, double tokens_per_weight, double token_tiles) {
  // No choice changes beyond these sizes, and the cost model counts tickets in 32 bits.
  const int tokens = static_cast<int>(std::min(tokens_per_weight, 0x1p16));
  if (tile.tokens == kTileRows) tile.tokens = std::max(kTileRows, tokens);
  return {tile, tokens, static_cast<int>(std::lround(std::clamp(token_tiles, 1.0, 0x1p10)))};
}

PlanShape planned(const ChainShape& chain) {
  // No tile tells apart the token counts that this rounds together.
  return {{round_up(chain.tokens, kTokenWidthStep), chain.layer_count, chain.layer_storage}};
}

PlanShape planned(const ExpertShape& shape) {
  const double used = shape.expected_experts();
  const double tokens = std::round(static_cast<double>(shape.slots()) / used);
  return ragged_shape(tile_shape(shape), tokens, used * std::ceil(tokens / kTileRows));
}

/// A token tile counts by its share of the widest GEMM's columns.
PlanShape planned(std::span<const ChainShape> groups) {
  const ChainShape tile = tile_shape(groups);
  double tokens = 0;
  double columns = 0;
  for (const ChainShape& group : groups) {
    tokens += static_cast<double>(group.tokens);
    columns += static_cast<double>(ceil_div(group.tokens, kTileRows) * group.layers()[0].outputs);
  }
  return ragged_shape(tile, tokens / static_cast<double>(groups.size()),
                      columns / static_cast<double>(tile.layers()[0].outputs));
}

}  // namespace

std::optional<std::string> find_flaw(const Plan& plan, const ExpertShape& shape) {
  if (plan.is_decode) {
    if (fits_decode(shape)) return find_flaw(plan, shape.chain);
    return fmt::format(
        "the decode kernel takes 1 to {} tokens, and up to {} experts in [out, in] order",
        kMaxDecodeTokens, kMaxDecodeExperts);
  }
  return find_ragged_flaw(plan, tile_shape(shape), most_row_tiles(shape));
}

std::optional<std::string> find_flaw(const Plan& plan, std::span<const ChainShape> groups) {
  std::int64_t token_tiles = 0;
  for (const ChainShape& group : groups) token_tiles += ceil_div(group.tokens, kTileRows);
  return find_ragged_flaw(plan, tile_shape(groups), token_tiles);
}

PlanShape plan_shape(const Workload& workload) {
  return std::visit([](const auto& shape) { return planned(shape); }, workload);
}

}  // namespace tilepipe
