#include "plan/plan.hpp"

#include <fmt/format.h>

#include <bit>

#include "plan/schedule.hpp"

namespace tilepipe {
namespace {

// Leaves room in a 32-bit ticket for the draws that find no work.
constexpr std::int64_t kMaxTasks = std::int64_t{1} << 30;

std::int64_t tile_count(const Plan& plan, const StagePlan& stage, const LayerShape& layer,
                        std::int64_t tokens) {
  return ceil_div(tokens, plan.tile_tokens()) * ceil_div(layer.outputs, tile_columns(stage, layer));
}

std::optional<std::string> find_stage_flaw(const Plan& plan, const StagePlan& stage,
                                           const LayerShape& layer, const ChainShape& shape) {
  if (layer.precision != shape.precision()) return "the precision differs from the first layer's";
  if (layer.precision == Precision::kFp8 && plan.is_swapped())
    return "token_width is set, but must be 0 for FP8 weights";
  if (layer.precision == Precision::kMxfp8) {
    if (!plan.is_swapped() || stage.stagger_slots != 0)
      return "MXFP8 weights need a token_width, and stagger_slots of 0";
    if (layer.link != Link::kNone && plan.token_width != widest_token_tile(shape)) {
      return fmt::format("token_width is {}, but must be {} for experts and links",
                         plan.token_width, widest_token_tile(shape));
    }
  }
  if (plan.is_swapped() && !can_swap(layer)) {
    return "token_width is set, but needs weights in [out, in] order, and a gate that has a "
           "multiple of 8 rows and the other weight's stride";
  }
  if (plan.is_swapped() && stage.tile_width != kTileRows) {
    return fmt::format("tile_width is {}, but must be {} when token_width is set", stage.tile_width,
                       kTileRows);
  }
  if (!allows_width(layer, stage.tile_width)) {
    const bool skips_some = layer.precision == Precision::kFp8 && tile_width_step(layer) < kBlockK;
    return fmt::format("tile_width is {}, but must be {}a multiple of {} up to {}",
                       stage.tile_width, skips_some ? "32 or " : "",
                       skips_some ? kBlockK : tile_width_step(layer), kMaxTileWidth);
  }
  if (stage.splits < 1 || stage.splits > kMaxSplits || stage.finisher_lead < 0 ||
      k_blocks(layer) - stage.finisher_lead < stage.splits) {
    return fmt::format(
        "splits is {} with finisher_lead {}, but must be 1 to {} and leave each piece some of the "
        "{} K blocks",
        stage.splits, stage.finisher_lead, kMaxSplits, k_blocks(layer));
  }
  // The math warps hold one slot while they wait for the next, and the ring's end may waste one.
  if (stage.slot_depth < 1 || stage.slot_depth > kMaxSlotDepth ||
      !std::has_single_bit(static_cast<unsigned>(stage.slot_depth)) ||
      stage.slot_depth * block_bytes(plan, stage, shape) > kRingBytes / 3) {
    return fmt::format(
        "slot_depth is {}, but must be a power of two up to {} and let three slots fit the ring",
        stage.slot_depth, kMaxSlotDepth);
  }
  if (stage.group_rows < 1 || (plan.cluster_size > 1 && stage.group_rows % 2 != 0)) {
    return fmt::format("group_rows is {}, but must be positive, and even in a cluster",
                       stage.group_rows);
  }
  // The second warpgroup releases none of these slots until the first is through them.
  const int ring_slots =
      smaller(kRingBytes / (stage.slot_depth * block_bytes(plan, stage, shape)), kRingSlots);
  if (stage.stagger_slots < 0 || stage.stagger_slots >= ring_slots) {
    return fmt::format("stagger_slots is {}, but must be under the {} slots of the ring",
                       stage.stagger_slots, ring_slots);
  }
  if (stage.waiting_window_kib < 0 || stage.waiting_window_kib > kRingBytes / 1024) {
    return fmt::format("waiting_window_kib is {}, but must be 0 to {}", stage.waiting_window_kib,
                       kRingBytes / 1024);
  }
  if (stage.window_kib < 1 || stage.window_kib > kRingBytes / 1024) {
    return fmt::format("window_kib is {}, but must be 1 to {}", stage.window_kib,
                       kRingBytes / 1024);
  }
  return std::nullopt;
}

}  // namespace

std::int64_t partial_bytes(const Plan& plan, const StagePlan& stage, const LayerShape& layer,
                           std::int64_t tokens) {
  return tile_count(plan, stage, layer, tokens) * (stage.splits - 1) * product_width(plan, stage) *
         partial_rows(plan, tokens) * std::int64_t{sizeof(float)};
}

std::optional<std::string> find_flaw(const Plan& plan, const ChainShape& shape) {
  if (plan.stage_count != shape.layer_count) {
    return fmt::format("the plan has {} stages, but the chain has {} layers", plan.stage_count,
                       shape.layer_count);
  }
  if (plan.cluster_size != 1 && plan.cluster_size != 2) {
    return fmt::format("cluster_size is {}, but must be 1 or 2", plan.cluster_size);
  }
  if (plan.token_width < 0 || plan.token_width % kTokenWidthStep != 0 ||
      plan.token_width > widest_token_tile(shape)) {
    return fmt::format(
        "token_width is {}, but must be a multiple of {} up to {} that {} tokens fill",
        plan.token_width, kTokenWidthStep, widest_token_tile(shape), shape.tokens);
  }
  std::int64_t tasks = 0;
  std::int64_t partials = 0;
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    const LayerShape& layer = shape.layers()[index];
    if (auto flaw = find_stage_flaw(plan, stage, layer, shape)) {
      return fmt::format("in stage {}, {}", index, *flaw);
    }
    tasks += tile_count(plan, stage, layer, shape.tokens) * stage.splits;
    if (tasks > kMaxTasks) return fmt::format("the plan has over {} tasks", kMaxTasks);
    partials += partial_bytes(plan, stage, layer, shape.tokens);
  }
  if (partials > kMaxPartialBytes) {
    return fmt::format("the split sums take {} bytes, but may take {}", partials, kMaxPartialBytes);
  }
  return std::nullopt;
}

std::string describe(const Plan& plan) {
  std::string text;
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    text += fmt::format("{}{}x{}", index == 0 ? "" : " | ", plan.tile_tokens(), stage.tile_width);
    if (plan.cluster_size == 2) text += stage.pairing == Pairing::kSharedWeights ? "w" : "t";
    if (stage.splits > 1) text += fmt::format("/{}", stage.splits);
  }
  return text;
}

}  // namespace tilepipe
