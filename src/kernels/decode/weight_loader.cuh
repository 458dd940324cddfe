// The role that streams weights. It never waits for an input, only for room in the ring.
#pragma once

#include "kernels/common/group_fetcher.cuh"
#include "kernels/decode/block.cuh"

namespace tilepipe::kernels::decode {

/// What DRAM delivers to a block while the launch is setting up.
inline constexpr int kPrefetchBytes = 48 * 1024;
/// The next ticket is drawn so many steps before a task's last load.
inline constexpr int kAskingSteps = 2;

/// The two boxes of each of a task's steps.
template <typename Block>
class WeightBoxes {
 public:
  TILEPIPE_DEVICE WeightBoxes(const Block& block, const Task& work) : block_(block), work_(work) {
    const Parameters& parameters = block.parameters;
    const DecodeStageSchedule& stage = parameters.schedule.stages[work.stage];
    second_map_ = &parameters.maps[parameters.stages[work.stage].maps].weight;
    first_map_ = stage.panels == Panels::kGateAndUp ? block.gate_map(work) : second_map_;
    first_row_ = work.column_tile * stage.tile_columns;
    second_row_ = first_row_ + (stage.panels == Panels::kRows ? stage.panel_rows : 0);
    second_column_ = stage.step_columns() - stage.block_k;
    column_shift_ = block.has_four_bits(work) ? 1 : 0;  // The maps count bytes.
  }

  TILEPIPE_DEVICE auto of(int step) const {
    const StepPlace place = block_.place_of(work_, step);
    const int expert = block_.expert_in(work_, place.slot);
    const int column = place.column >> column_shift_;
    struct {
      decltype(Block::box(nullptr, 0, 0, 0)) first, second;
    } const boxes{Block::box(first_map_, column, first_row_, expert),
                  Block::box(second_map_, column + second_column_, second_row_, expert)};
    return boxes;
  }

  /// Ahead of each weight's first step. The cluster's blocks share out the rows.
  TILEPIPE_DEVICE void prefetch_scales(int step) const {
    if constexpr (Block::kHasFourBits) {
      const DecodeStageSchedule& stage = block_.schedule().stages[work_.stage];
      const StepPlace place = block_.place_of(work_, step);
      const bool has_several = block_.stacking(work_) == Stacking::kInputs;
      if (column_shift_ == 0 || step != (has_several ? place.slot * stage.per_expert.value : 0))
        return;
      const int share = stage.panel_rows >> block_.schedule().cluster_shift;
#pragma unroll 1
      for (int panel = 0; panel < 2; ++panel) {
        const int row = (panel == 0 ? first_row_ : second_row_) + block_.rank * share;
        prefetch_groups(block_.groups(work_, panel), block_.expert_in(work_, place.slot), row,
                        min(share, stage.outputs - row));
      }
    }
  }

 private:
  const Block& block_;
  const Task& work_;
  const CUtensorMap* first_map_;
  const CUtensorMap* second_map_;
  int first_row_;
  int second_row_;
  int second_column_;
  int column_shift_;
};

/// Starts DRAM on the first tasks' weights before any ticket is drawn. The cluster takes its own
/// number as the ticket: whoever draws that one finds its weights in L2. One thread calls it.
TILEPIPE_DEVICE void prefetch_first_weights(const auto& block) {
  if (block.worker() >= min(block.schedule().ticket_count, block.schedule().first_expert_ticket))
    return;
  const Task work = task(block.schedule(), block.worker(), block.rank);
  const WeightBoxes boxes(block, work);
  const std::uint64_t policy = ptx::cache_policy(/*evict_first=*/true);
  const int step_bytes = block.schedule().stages[work.stage].step_bytes();
#pragma unroll 1
  for (int step = 0; step < work.k_end && step * step_bytes < kPrefetchBytes; ++step) {
    const auto [first, second] = boxes.of(step);
    ptx::prefetch_box(first, policy);
    ptx::prefetch_box(second, policy);
    boxes.prefetch_scales(step);
  }
}

/// One warp plays it.
template <typename Block>
TILEPIPE_DEVICE void run_weight_loader(const Block& block) {
  constexpr int kSlots = Block::Shared::kSlots;
  auto& shared = block.shared;
  const std::uint64_t policy = ptx::cache_policy(/*evict_first=*/true);
  typename Block::StepCursor slot;
  block.for_each_task([&](const Assignment& next) {
    block.release(next);
    const Task& work = next.task;
    const DecodeStageSchedule& stage = block.schedule().stages[work.stage];
    const WeightBoxes boxes(block, work);
    const int window = min(stage.window, kSlots);
    const int waiting_window = min(stage.waiting_window, kSlots);
    const int asking_step = max(work.k_end - kAskingSteps, 0);
    const auto ask_at = [&](int step) {
      shared.ticket_wanted.arrive_in(0, step == asking_step && block.rank == 0 && block.lane == 0);
    };
#pragma unroll 1
    for (int step = 0; step < work.k_end; ++step, slot = slot + 1) {
      ask_at(step);
      const auto [first, second] = boxes.of(step);
      (slot - kSlots).wait(shared.step_released);
      // Weights that the math warps are waiting for may fill the longer window. Those that will
      // wait for an input keep to the shorter one, so that signals meet short queues.
      while (!__any_sync(~0U, (slot - waiting_window).has_passed(shared.weights_filled) ||
                                  (slot - window).has_passed(shared.step_released))) {
      }
      if (ptx::elect_one()) {
        ptx::Barrier& filled = shared.weights_filled[slot.place];
        const std::uint32_t target = ptx::shared_address(shared.panels[slot.place]);
        filled.arrive_expecting(stage.step_bytes());
        ptx::load_box(target, first, filled, policy);
        ptx::load_box(target + kPanelBytes, second, filled, policy);
        boxes.prefetch_scales(step);
      }
      __syncwarp();
    }
    ask_at(work.k_end);
  });
}

}  // namespace tilepipe::kernels::decode
