#include "plan/kernel_spec.hpp"

namespace tilepipe {
namespace {

TaskCost portable_task_cost(const Machine& machine, const Schedule& schedule, int stage,
                            const LayerShape& layer) {
  const PortableFit& fit = machine.portable;
  const StageSchedule& tiles = schedule.stages[stage];
  const int tokens = smaller(schedule.tokens, schedule.tile_tokens);
  const int width = tiles.plan.tile_width;
  const double dram_bytes = static_cast<double>(layer.weight_bytes()) / tiles.column_tiles /
                            schedule.row_tiles / tiles.k_blocks;
  const double partial_us = transfer_us(tokens * width * 1.0 * sizeof(float), fit.partial_gb_per_s);
  // A task takes the smallest of the four main loops that holds its tile.
  return {.start_us = fit.task_us,
          .block_us = tokens <= kWarpRows        ? fit.block_16x128_us
                      : tokens <= kWarpgroupRows ? fit.block_64x128_us
                      : width <= kTileRows       ? fit.block_128x128_us
                                                 : fit.block_128x256_us,
          .block_demand = {.dram = transfer_us(dram_bytes, machine.sms * fit.sm_dram_gb_per_s)},
          .partial_store_us = fit.hand_over_us + partial_us,
          .partial_load_us = partial_us};
}

/// Here the window is how far a tile prefetches into L2 before it waits. Twice as far gains 1% for
/// a chain on an H100, but only a GPU with many SMs has the L2 for it.
void set_prefetch(StagePlan& stage, const Plan& /*layout*/, const PlanShape& shape,
                  const LayerShape& /*layer*/, const Machine& machine) {
  const bool has_room = !shape.is_ragged() && machine.sms >= machine.portable.large_l2_sms;
  stage.window_kib = smaller(machine.portable.prefetch_kib * (has_room ? 2 : 1), kRingKib);
}

}  // namespace

constexpr KernelSpec kPortableSpec{.cluster_size = 1,
                                   .fewest_tile_tokens = kWarpgroupRows,
                                   .most_tile_tokens = kWarpgroupRows,
                                   .tile_token_step = kWarpgroupRows,
                                   .narrow_waves = 8,
                                   .split_waves = 8,
                                   .last_split_waves = 8,
                                   .most_partial_bytes = kMaxPartialBytes,
                                   .is_warp_specialized = false,
                                   .task_cost = portable_task_cost,
                                   .fill_settings = set_prefetch};

}  // namespace tilepipe
