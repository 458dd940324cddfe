#include <algorithm>

#include "plan/kernel_spec.hpp"

namespace tilepipe {
namespace {

double arithmetic_us(double flops, double tflops) {
  return flops / (tflops * 1e6);
}

/// The share of tiles that get each operand from a load shared with a partner.
struct Sharing {
  double weights;
  double tokens;
};

Sharing sharing(const Schedule& schedule, const StagePlan& plan) {
  if (schedule.cluster_size == 1) return {0, 0};
  if (plan.pairing == Pairing::kSharedTokens) return {0, 1};
  const double odd = static_cast<double>(schedule.row_tiles % 2) / schedule.row_tiles;
  return {1 - odd, odd};
}

TaskCost hopper_task_cost(const Machine& machine, const Schedule& schedule, int stage,
                          const LayerShape& layer) {
  const StageSchedule& tiles = schedule.stages[stage];
  const StagePlan& plan = tiles.plan;
  const double width = traits(schedule.main_loop).widens_weights()
                           ? widened_width(widened_width_number(tiles.product_width))
                           : tiles.product_width;
  const double tokens = static_cast<double>(schedule.tokens) / schedule.row_tiles;
  const int row_bytes = traits(schedule.main_loop).weight_row_bytes();
  const double weight_bytes = plan.tile_width * row_bytes;
  const double block_bytes = weight_bytes + schedule.token_box_rows * schedule.token_row_bytes;

  // A warpgroup with no token skips its product. Below a width of 64, reading the 64-row operand
  // from shared memory takes longer than multiplying.
  const double rows =
      schedule.is_swapped
          ? kTileRows
          : static_cast<double>(round_up(schedule.tokens, kWarpgroupRows)) / schedule.row_tiles;
  // In 16-bit terms: FP8 multiplies twice the values in the same time.
  const int depth = schedule.token_row_bytes / kElementBytes;
  const double flops = 2.0 * depth * rows * std::max(width, (width + kWarpgroupRows) / 2);

  const LoopFit& extra = machine.fit(schedule.main_loop);
  TaskCost cost;
  cost.ring_blocks = ring_slots(plan, static_cast<int>(block_bytes)) * plan.slot_depth;
  const double blocks_in_flight =
      std::min(cost.ring_blocks - plan.slot_depth, plan.window_kib * 1024 / block_bytes);
  cost.block_us = soft_max(arithmetic_us(flops, machine.sm_tflops),
                           transfer_us(block_bytes, machine.sm_load_gb_per_s),
                           machine.block_us + machine.slot_us / plan.slot_depth + extra.block_us +
                               extra.width_us * width / kMaxTileWidth,
                           machine.load_us / blocks_in_flight);

  const Sharing shared = sharing(schedule, plan);
  const double l2_bytes = weight_bytes * (1 - shared.weights / 2) +
                          tokens * schedule.token_row_bytes * (1 - shared.tokens / 2);
  // The last column tile may hang over the edge, and a raster band reads weights once.
  const double dram_bytes = static_cast<double>(layer.weight_rows()) / tiles.column_tiles *
                            row_bytes / std::min(schedule.row_tiles, plan.band_tiles);
  const double blocks = schedule.cluster_size;
  cost.block_demand = {blocks * transfer_us(dram_bytes, machine.dram_gb_per_s),
                       blocks * transfer_us(l2_bytes, machine.l2_gb_per_s),
                       blocks * (arithmetic_us(flops, machine.power_tflops) +
                                 transfer_us(l2_bytes, machine.power_l2_gb_per_s) +
                                 transfer_us(dram_bytes, machine.power_dram_gb_per_s))};

  // Activating a value takes about as long as storing one.
  const double values = schedule.partial_rows * width;
  const double passes =
      (layer.gated ? 0.5 : 1.0) * (layer.activation == Activation::kIdentity ? 1 : 2);
  cost.output_us =
      machine.task_us + transfer_us(passes * values * kElementBytes, machine.sm_store_gb_per_s);
  cost.partial_store_us = extra.hand_over_us + machine.task_us +
                          transfer_us(values * sizeof(float), machine.sm_store_gb_per_s);
  cost.partial_load_us =
      extra.piece_us + transfer_us(values * sizeof(float), machine.sm_load_gb_per_s);
  return cost;
}

void set_ring(StagePlan& stage, const Plan& layout, const PlanShape& shape, const LayerShape& layer,
              const Machine& machine) {
  const PlanFit& fit = machine.planning;
  const LoopFit& loop = machine.fit(layer.main_loop);
  const std::int64_t tokens = shape.chain.tokens;
  const int bytes = block_bytes(layout, stage, shape.chain);
  const int piece_blocks = static_cast<int>(k_blocks(layer) / stage.splits);
  const int slot_bytes = std::min(loop.slot_kib * 1024, kRingBytes / 3);
  while (2 * stage.slot_depth <= kMaxSlotDepth && 2 * stage.slot_depth * bytes <= slot_bytes &&
         4 * stage.slot_depth <= piece_blocks) {
    stage.slot_depth *= 2;
  }
  if (shape.is_ragged() ? tokens < kTileRows : tokens <= layout.tile_tokens()) {
    const std::int64_t weight_bytes = stage.tile_width * traits(layer.main_loop).weight_row_bytes();
    stage.window_kib =
        static_cast<int>(smaller(std::int64_t{fit.window_kib} * bytes / weight_bytes, kRingKib));
  } else if (stage.splits > 1) {
    stage.finisher_lead = std::min(fit.finisher_lead, piece_blocks / 4);
  }
  // Only a chain's kernel has a window for waiting.
  if (!shape.is_ragged() && tokens <= loop.waiting_tokens)
    stage.waiting_window_kib = std::min(fit.waiting_window_kib, kRingKib);
  if (tokens >= fit.staggered_tokens && traits(layer.main_loop).swapping != Swapping::kAlways)
    stage.stagger_slots = std::min(loop.stagger_slots, ring_slots(stage, bytes) - 1);
}

constexpr std::array<Variation, 4> kRingVariations{
    [](StagePlan& stage, const PlanShape&) { stage.slot_depth *= 2; },
    [](StagePlan& stage, const PlanShape&) { stage.window_kib = kRingKib; },
    [](StagePlan& stage, const PlanShape&) { stage.finisher_lead += stage.splits > 1 ? 6 : 0; },
    [](StagePlan& stage, const PlanShape& shape) {
      if (shape.chain.tokens > kWarpgroupRows)
        stage.stagger_slots = stage.stagger_slots == 0 ? 2 : 0;
    }};

}  // namespace

constexpr KernelSpec kHopperSpec{.cluster_size = 2,
                                 .fewest_tile_tokens = kWarpgroupRows + kTokenWidthStep,
                                 .most_tile_tokens = kMaxTileWidth,
                                 .tile_token_step = kTokenWidthStep,
                                 .narrow_waves = 4,
                                 .split_waves = 1,
                                 .last_split_waves = 2.5,
                                 .is_warp_specialized = true,
                                 .task_cost = hopper_task_cost,
                                 .fill_settings = set_ring,
                                 .variations = kRingVariations};

}  // namespace tilepipe
