#include "plan/plan_space.hpp"

#include <algorithm>

namespace tilepipe {
namespace {

// A slot's fixed cost vanishes at about this size, and smaller ones keep the ring fuller.
constexpr int kSlotBytes = 40 * 1024;
// Its scales make a slot dearer.
constexpr int kFp8SlotBytes = 48 * 1024;
// With this much of its weights in flight, half of the SMs can still saturate DRAM.
constexpr int kWeightWindowKib = 80;
// While an input is late, deeper queues than this delay it by more than they gain.
constexpr int kWaitingWindowKib = 56;
// A shorter piece of K costs more to hand over than it takes to multiply.
constexpr int kFewestPieceBlocks = 4;

}  // namespace

StagePlan with_settings(StagePlan stage, const Plan& layout, const ChainShape& shape,
                        const LayerShape& layer) {
  const int bytes = block_bytes(layout, stage, shape);
  const std::int64_t row_tiles = ceil_div(shape.tokens, layout.tile_tokens());
  const std::int64_t piece_blocks = k_blocks(layer) / stage.splits;
  const bool is_fp8 = layer.precision == Precision::kFp8;
  const int slot_bytes = is_fp8 ? kFp8SlotBytes : kSlotBytes;
  while (2 * stage.slot_depth <= kMaxSlotDepth && 2 * stage.slot_depth * bytes <= slot_bytes &&
         4 * stage.slot_depth <= piece_blocks) {
    stage.slot_depth *= 2;
  }
  // Groups hold about 2048 tokens.
  stage.group_rows = round_up(ceil_div(2048, layout.tile_tokens()), 2);
  if (layer.link == Link::kRows) {
    // The next device waits for a whole group, but each group reads the weights again.
    stage.group_rows = row_tiles <= 16 ? 2 : row_tiles <= 64 ? 4 : 8;
  }
  stage.stream_weights = shape.tokens <= 1024;
  if (row_tiles == 1) {
    stage.window_kib =
        std::min(stage.window_kib, kWeightWindowKib * bytes / (stage.tile_width * kBlockRowBytes));
  }
  if (shape.tokens <= (is_fp8 ? kTileRows : kWarpgroupRows))
    stage.waiting_window_kib = kWaitingWindowKib;
  if (shape.tokens >= 1024 && layer.precision != Precision::kMxfp8) {
    // Three full-width slots last about as long as one warpgroup's epilogue. But with FP8 a
    // warpgroup that runs alone leaves the tensor cores idle while it adds.
    stage.stagger_slots = std::min(is_fp8 ? 1 : 3, kRingBytes / (stage.slot_depth * bytes) - 1);
  }
  if (stage.splits > 1 && row_tiles > 1) {
    stage.finisher_lead = static_cast<int>(std::min<std::int64_t>(8, piece_blocks / 4));
  }
  return stage;
}

std::vector<Plan> plan_layouts(const ChainShape& shape, const Machine& machine) {
  const Plan plain{.cluster_size = machine.sms > 1 ? 2 : 1, .stage_count = shape.layer_count};
  const auto layers = shape.layers();
  const bool must_swap = shape.precision() == Precision::kMxfp8;
  std::vector<Plan> layouts;
  const auto add = [&](std::int64_t token_width) {
    Plan layout = plain;
    layout.token_width = static_cast<int>(token_width);
    if (layouts.empty() || layout != layouts.back()) layouts.push_back(layout);
  };
  const int widest = widest_token_tile(shape);
  if (!must_swap) add(0);
  if (shape.tokens <= kWarpgroupRows || !std::ranges::all_of(layers, [](const LayerShape& layer) {
        return can_swap(layer) && layer.link == Link::kNone;
      })) {
    if (must_swap) add(widest);
    return layouts;
  }

  // The fewest token tiles that hold the tokens, and the next few counts, each evenly filled.
  const std::int64_t fewest = ceil_div(shape.tokens, widest);
  for (std::int64_t tiles = fewest; tiles <= std::min(fewest + 2, 2 * fewest); ++tiles) {
    const std::int64_t width = round_up(ceil_div(shape.tokens, tiles), kTokenWidthStep);
    if (width > kWarpgroupRows) add(width);
  }
  return layouts;
}

std::vector<StagePlan> stage_choices(const Plan& layout, const ChainShape& shape, int layer,
                                     const Machine& machine) {
  const LayerShape& sizes = shape.layers()[layer];
  const std::int64_t row_tiles = ceil_div(shape.tokens, layout.tile_tokens());
  const int step = layout.is_swapped() ? kTileRows : tile_width_step(sizes);
  // With few tokens a wider tile saves no traffic to speak of, and long tasks end further apart.
  const int widest = layout.is_swapped() || shape.tokens <= kWarpgroupRows
                         ? std::max(step, kTileRows)
                         : kMaxTileWidth;

  std::vector<StagePlan> choices;
  for (int width = widest; width >= step; width -= step) {
    if (!allows_width(sizes, width)) continue;
    StagePlan stage{.tile_width = width};
    const std::int64_t tiles = row_tiles * ceil_div(sizes.outputs, tile_columns(stage, sizes));
    // Narrow tiles and splits serve to fill the SMs, which a few waves do anyway.
    if (2 * width < kMaxTileWidth && tiles > 4 * std::int64_t{machine.sms} && !choices.empty())
      break;
    for (stage.splits = 1; stage.splits <= kMaxSplits; ++stage.splits) {
      if (stage.splits > 1 && (k_blocks(sizes) < std::int64_t{stage.splits} * kFewestPieceBlocks ||
                               tiles * stage.splits > (layer + 1 == shape.layer_count ? 5 : 2) *
                                                          std::int64_t{machine.sms} / 2)) {
        break;
      }
      stage.pairing = Pairing::kSharedTokens;
      choices.push_back(with_settings(stage, layout, shape, sizes));
      if (layout.cluster_size == 2 && row_tiles > 1) {
        stage.pairing = Pairing::kSharedWeights;
        choices.push_back(with_settings(stage, layout, shape, sizes));
      }
    }
  }
  return choices;
}

std::vector<Plan> setting_variants(const Plan& plan, const ChainShape& shape) {
  std::vector<Plan> variants;
  const auto vary = [&](auto change) {
    Plan variant = plan;
    std::for_each_n(variant.stages.begin(), variant.stage_count, change);
    if (variant != plan && !find_flaw(variant, shape)) variants.push_back(variant);
  };
  vary([](StagePlan& stage) { stage.stream_weights = !stage.stream_weights; });
  vary([](StagePlan& stage) { stage.slot_depth *= 2; });
  vary([](StagePlan& stage) { stage.window_kib = StagePlan().window_kib; });
  vary([](StagePlan& stage) { stage.finisher_lead += stage.splits > 1 ? 6 : 0; });
  if (shape.tokens > kWarpgroupRows) {
    vary([](StagePlan& stage) { stage.stagger_slots = stage.stagger_slots == 0 ? 2 : 0; });
  }
  if (shape.tokens > 1024)
    vary([](StagePlan& stage) { stage.group_rows = round_up(stage.group_rows / 2, 2); });
  return variants;
}

}  // namespace tilepipe
