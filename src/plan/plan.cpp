#include "plan/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <tuple>

#include "plan/decode_schedule.hpp"

namespace tilepipe {
namespace {

// Leaves room in a 32-bit ticket for the draws that find no work.
constexpr std::int64_t kMaxTasks = std::int64_t{1} << 30;

std::optional<std::string> find_stage_flaw(const Plan& plan, const StagePlan& stage,
                                           const LayerShape& layer, const ChainShape& shape) {
  if (layer.main_loop != shape.main_loop()) return "the precision differs from the first layer's";
  const MainLoopTraits loop = traits(layer.main_loop);
  if (loop.swapping == Swapping::kNever && plan.is_swapped())
    return fmt::format("token_width is set, but must be 0 for {} weights", loop.label);
  if (loop.swapping == Swapping::kAlways) {
    if (!plan.is_swapped() || stage.stagger_slots != 0)
      return fmt::format("{} weights need a token_width, and stagger_slots of 0", loop.label);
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
    const int step = tile_width_step(layer);
    return fmt::format("tile_width is {}, but must be {}a multiple of {} up to {}",
                       stage.tile_width,
                       step < loop.rows_per_scale ? fmt::format("{} or ", step) : "",
                       std::max(step, loop.rows_per_scale), loop.max_tile_width);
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
  if (stage.band_tiles < 1 || (plan.cluster_size > 1 && stage.band_tiles % 2 != 0)) {
    return fmt::format("group_rows is {}, but must be positive, and even in a cluster",
                       stage.band_tiles);
  }
  // The second warpgroup releases no staggered slot until the first is through them all.
  const int slots = ring_slots(stage, block_bytes(plan, stage, shape));
  for (const auto& [name, value, least, most] :
       {std::tuple{"stagger_slots", stage.stagger_slots, 0, slots - 1},
        std::tuple{"waiting_window_kib", stage.waiting_window_kib, 0, kRingKib},
        std::tuple{"window_kib", stage.window_kib, 1, kRingKib}}) {
    if (value < least || value > most)
      return fmt::format("{} is {}, but must be {} to {}", name, value, least, most);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> find_flaw(const Plan& plan, const ChainShape& shape,
                                     std::int64_t token_tiles) {
  if (plan.stage_count != shape.layer_count) {
    return fmt::format("the plan has {} stages, but the chain has {} layers", plan.stage_count,
                       shape.layer_count);
  }
  if (plan.is_decode) {
    if (token_tiles != 0) return "the decode kernel takes no groups";
    return find_decode_flaw(plan, shape);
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
  if (token_tiles == 0) token_tiles = ceil_div(shape.tokens, plan.tile_tokens());
  std::int64_t tasks = 0;
  std::int64_t partials = 0;
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    const LayerShape& layer = shape.layers()[index];
    if (auto flaw = find_stage_flaw(plan, stage, layer, shape)) {
      return fmt::format("in stage {}, {}", index, *flaw);
    }
    const std::int64_t tiles = token_tiles * ceil_div(layer.outputs, tile_columns(stage, layer));
    tasks += tiles * stage.splits;
    if (tasks > kMaxTasks) return fmt::format("the plan has over {} tasks", kMaxTasks);
    partials += tiles * tile_partial_bytes(plan, stage, shape.tokens);
  }
  if (partials > kMaxPartialBytes) {
    return fmt::format("the split-K partials take {} bytes, but may take {}", partials,
                       kMaxPartialBytes);
  }
  return std::nullopt;
}

std::string describe(const Plan& plan) {
  std::string text;
  for (int index = 0; index < plan.stage_count; ++index) {
    const StagePlan& stage = plan.stages[index];
    if (index > 0) text += " | ";
    if (plan.is_decode) {
      text += fmt::format("{}/{}", stage.tile_width, plan.cluster_size);
      continue;
    }
    text += fmt::format("{}x{}", plan.tile_tokens(), stage.tile_width);
    if (plan.cluster_size == 2) text += stage.pairing == Pairing::kSharedWeights ? "w" : "t";
    if (stage.splits > 1) text += fmt::format("/{}", stage.splits);
  }
  return text;
}

}  // namespace tilepipe
