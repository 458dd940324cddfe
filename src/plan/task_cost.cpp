#include "plan/task_cost.hpp"

#include <algorithm>
#include <cmath>

namespace tilepipe {
namespace {

double arithmetic_us(double flops, double tflops) {
  return flops / (tflops * 1e6);
}

/// What quantised weights add to the machine's figures, as fitted on an H100.
struct Surcharge {
  double block_us = 0;
  double width_us = 0;  ///< Also for each block, at the greatest width.
  double piece_us = 0;  ///< For each piece of K that a finisher adds.
  double hand_over_us = 0;
};

Surcharge surcharge(Precision precision) {
  if (precision == Precision::kFp8) return {0, 0.3, 0.3, 0.8};
  return precision == Precision::kMxfp8 ? Surcharge{0.35, 0.3, 0.9, 0} : Surcharge{};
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

}  // namespace

double soft_max(double a, double b, double c, double d) {
  const auto eighth_power = [](double value) {
    const double fourth = (value * value) * (value * value);
    return fourth * fourth;
  };
  return std::sqrt(
      std::sqrt(std::sqrt(eighth_power(a) + eighth_power(b) + eighth_power(c) + eighth_power(d))));
}

double slowdown(const Demand& load) {
  // Shared resources saturate more sharply than an SM's own limits.
  return std::sqrt(soft_max(1, load.dram * load.dram, load.l2 * load.l2, load.power * load.power));
}

TaskCost task_cost(const Machine& machine, const Schedule& schedule, int stage,
                   const LayerShape& layer) {
  const StageSchedule& tiles = schedule.stages[stage];
  const StagePlan& plan = tiles.plan;
  const double width = tiles.product_width;
  const double tokens = static_cast<double>(schedule.tokens) / schedule.row_tiles;
  const double weight_bytes = plan.tile_width * kBlockRowBytes;
  const double block_bytes = weight_bytes + schedule.token_box_rows * schedule.token_row_bytes;

  // A warpgroup with no token skips its product. Below a width of 64, reading the 64-row operand
  // from shared memory takes longer than multiplying.
  const double rows =
      schedule.is_swapped
          ? kTileRows
          : static_cast<double>(round_up(schedule.tokens, kWarpgroupRows)) / schedule.row_tiles;
  // In 16-bit terms: FP8 multiplies twice the values in the same time.
  const int depth = schedule.precision == Precision::kMxfp8 ? kQuantizedBlockK : kBlockK;
  const double flops = 2.0 * depth * rows * std::max(width, (width + kWarpgroupRows) / 2);
  const int ring_slots =
      std::min(kRingSlots, static_cast<int>(kRingBytes / (plan.slot_depth * block_bytes)));

  const Surcharge extra = surcharge(schedule.precision);
  TaskCost cost{};
  cost.ring_blocks = ring_slots * plan.slot_depth;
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
  // The last column tile may hang over the edge, and a group of token tiles reads weights once.
  const double dram_bytes = static_cast<double>(layer.weight_rows()) / tiles.column_tiles *
                            kBlockRowBytes / std::min(schedule.row_tiles, plan.group_rows);
  const double blocks = schedule.cluster_size;
  cost.block_demand = {blocks * transfer_us(dram_bytes, machine.dram_gb_per_s),
                       blocks * transfer_us(l2_bytes, machine.l2_gb_per_s),
                       blocks * (arithmetic_us(flops, machine.power_tflops) +
                                 transfer_us(l2_bytes, machine.power_l2_gb_per_s) +
                                 transfer_us(dram_bytes, machine.power_dram_gb_per_s))};

  // Activating a sum takes about as long as storing one.
  const double sums = schedule.partial_rows * width;
  const double passes =
      (layer.gated ? 0.5 : 1.0) * (layer.activation == Activation::kIdentity ? 1 : 2);
  cost.output_us =
      machine.task_us + transfer_us(passes * sums * kElementBytes, machine.sm_store_gb_per_s);
  cost.partial_store_us = extra.hand_over_us + machine.task_us +
                          transfer_us(sums * sizeof(float), machine.sm_store_gb_per_s);
  cost.partial_load_us =
      extra.piece_us + transfer_us(sums * sizeof(float), machine.sm_load_gb_per_s);
  return cost;
}

}  // namespace tilepipe
