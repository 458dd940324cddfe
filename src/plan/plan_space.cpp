#include "plan/plan_space.hpp"

#include <algorithm>

namespace tilepipe {
namespace {

// A shorter piece of K costs more to hand over than it takes to multiply.
constexpr int kFewestPieceBlocks = 4;
// With a shorter K, a narrow tile takes DRAM less time than a task takes to set up and finish.
constexpr int kFewestNarrowBlocks = 8;

/// Then wide tiles and clusters save no traffic to speak of, and long tasks end further apart.
bool is_dram_bound(const PlanShape& shape, const PlanFit& fit) {
  return shape.is_ragged() ? shape.tokens_per_weight < fit.dram_bound_tokens
                           : shape.chain.tokens <= kWarpgroupRows;
}

/// The settings that order the tiles and steer L2, which are alike for every kernel.
StagePlan ordered_stage(const PlanShape& shape, int tile_tokens, const LayerShape& layer,
                        const PlanFit& fit) {
  StagePlan stage{.band_tiles = round_up(ceil_div(fit.band_tokens, tile_tokens), 2),
                  .stream_weights = shape.chain.tokens <= fit.streamed_tokens};
  if (layer.link == Link::kRows) {
    // The next device waits for a whole band, but each band reads the weights again.
    const std::int64_t row_tiles = ceil_div(shape.chain.tokens, tile_tokens);
    stage.band_tiles = row_tiles <= 16 ? 2 : 4;
  }
  if (shape.is_ragged()) {
    // With skewed routing, several tiles read one weight well before the average says so.
    stage.stream_weights = is_dram_bound(shape, fit);
    stage.mixes_experts = shape.chain.layer_count > 1 &&
                          shape.tokens_per_weight >= 2 * fit.dram_bound_tokens &&
                          shape.tokens_per_weight <= fit.mixed_tokens;
  }
  return stage;
}

}  // namespace

std::vector<Plan> PlanSpace::layouts() const {
  const ChainShape& chain = shape.chain;
  const bool clusters = machine.sms >= kernel.cluster_size &&
                        !(shape.is_ragged() && is_dram_bound(shape, machine.planning));
  Plan layout{.cluster_size = clusters ? kernel.cluster_size : 1, .stage_count = chain.layer_count};
  const bool must_swap = traits(chain.main_loop()).swapping == Swapping::kAlways;
  // Nothing promises that swapping the operands keeps the tensor cores' order of addition.
  const bool varies = chain.tokens > kWarpgroupRows &&
                      (must_swap || !constraints.batch_invariant) &&
                      std::ranges::all_of(chain.layers(), [](const LayerShape& layer) {
                        return can_swap(layer) && layer.link == Link::kNone;
                      });
  if (must_swap) layout.token_width = widest_token_tile(chain);
  if (!varies) return {layout};

  // The fewest token tiles that hold the tokens, and the next few counts, each evenly filled.
  std::vector<Plan> plans(must_swap ? 0 : 1, layout);
  const std::int64_t fewest =
      ceil_div(chain.tokens, std::min(widest_token_tile(chain), kernel.most_tile_tokens));
  for (std::int64_t tiles = fewest; tiles <= std::min(fewest + 2, 2 * fewest); ++tiles) {
    layout.token_width =
        round_up(static_cast<int>(ceil_div(chain.tokens, tiles)), kernel.tile_token_step);
    if (plans.empty() ||
        (layout.token_width >= kernel.fewest_tile_tokens && layout != plans.back()))
      plans.push_back(layout);
  }
  return plans;
}

std::vector<StagePlan> PlanSpace::stages(const Plan& layout, int index) const {
  const LayerShape& layer = shape.chain.layers()[index];
  const bool is_ragged = shape.is_ragged();
  const int tile_tokens = is_ragged ? kTileRows : layout.tile_tokens();
  const std::int64_t row_tiles =
      is_ragged ? shape.token_tiles : ceil_div(shape.chain.tokens, tile_tokens);
  // Only the routing tells how ragged tiles fall into waves, so fitting a width to the waves takes
  // a measurement.
  const bool only_halves = is_ragged && !is_for_tuning;
  const bool any_width = is_ragged && is_for_tuning;
  const bool is_short = is_ragged && k_blocks(layer) < kFewestNarrowBlocks;
  const bool is_narrow =
      layout.is_swapped() || (is_dram_bound(shape, machine.planning) && !any_width && !is_short);
  const int step = layout.is_swapped() ? kTileRows : tile_width_step(layer);
  // A split's partials fit the workspace only for few tokens, so no split suits every count.
  const int most_splits =
      is_ragged || constraints.batch_invariant
          ? 1
          : static_cast<int>(smaller(k_blocks(layer) / kFewestPieceBlocks, kMaxSplits));
  const auto most_split_tasks =
      static_cast<int>(machine.sms * (index + 1 < layout.stage_count ? kernel.split_waves
                                                                     : kernel.last_split_waves));

  std::vector<StagePlan> choices;
  StagePlan stage = ordered_stage(shape, tile_tokens, layer, machine.planning);
  const auto add = [&](Pairing pairing) {
    choices.emplace_back(stage).pairing = pairing;
    kernel.fill_settings(choices.back(), layout, shape, layer, machine);
  };
  for (int width = is_narrow ? std::max(step, kTileRows) : kMaxTileWidth; width >= step;
       width -= only_halves ? width / 2 : step) {
    if (!allows_width(layer, width)) continue;
    stage.tile_width = width;
    const std::int64_t column_tiles = ceil_div(layer.outputs, tile_columns(stage, layer));
    const std::int64_t tiles = row_tiles * column_tiles;
    const double waves = static_cast<double>(tiles) / machine.sms;
    if (!is_ragged && width < kTileRows && waves > kernel.narrow_waves && !choices.empty()) break;
    // It takes half of the SMs to saturate DRAM.
    if (only_halves && width > step && (waves < 0.5 || column_tiles == 1)) continue;
    for (stage.splits = 1; stage.splits <= std::max(1, most_splits); ++stage.splits) {
      if (stage.splits > 1 && (tiles * stage.splits > most_split_tasks ||
                               tiles * tile_partial_bytes(layout, stage, shape.chain.tokens) >
                                   kernel.most_partial_bytes / layout.stage_count)) {
        break;
      }
      // Ragged tiles fall back on sharing tokens wherever a weight has no second token tile.
      const bool picks_pairing = layout.cluster_size > 1 && !is_ragged;
      if (picks_pairing) add(Pairing::kSharedTokens);
      if (!picks_pairing || row_tiles > 1) add(Pairing::kSharedWeights);
    }
    if (only_halves && waves >= 1) break;
  }
  return choices;
}

std::vector<Plan> PlanSpace::variants(const Plan& plan) const {
  std::vector<Plan> plans;
  const auto vary = [&](Variation change) {
    for (StagePlan& stage : std::span(plans.emplace_back(plan).stages).first(plan.stage_count))
      change(stage, shape);
  };
  vary([](StagePlan& stage, const PlanShape&) { stage.stream_weights ^= true; });
  std::ranges::for_each(kernel.variations, vary);
  if (shape.is_ragged()) {
    vary([](StagePlan& stage, const PlanShape&) { stage.mixes_experts ^= true; });
  } else if (2 * shape.chain.tokens > machine.planning.band_tokens) {
    vary([](StagePlan& stage, const PlanShape&) {
      stage.band_tiles = round_up(stage.band_tiles / 2, 2);
    });
  }
  return plans;
}

}  // namespace tilepipe
