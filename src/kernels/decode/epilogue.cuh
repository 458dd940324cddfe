// The role of the four warps that add up a cluster's partials and finish a tile. They also run the
// passes over rows.
#pragma once

#include "kernels/common/probe.cuh"
#include "kernels/decode/tile_epilogue.cuh"
#include "kernels/decode/tile_sum.cuh"

namespace tilepipe::kernels::decode {

template <typename Block>
TILEPIPE_DEVICE void run_row_pass(const Block& block, const Task& work, int thread) {
  const StageOperands& operands = block.parameters.stages[work.stage];
  if constexpr (Block::kHasExperts) {
    if (operands.chooses) {
      if (thread < 32)
        choose_experts<kMaxDecodeExperts>(block.experts().choice, work.row_tile, block.lane,
                                          block.is_poisoned());
      return;
    }
  }
  AddNormRow(FixedElement<Block::kDType>(), operands.stream, work.row_tile, thread)
      .run(block.shared.totals, block.is_poisoned());
  ptx::sync_warps<kEpilogueWarps>();
}

/// The code for sums over devices would slow a layer that has none by a microsecond or two.
template <bool kHasSums, typename Block>
TILEPIPE_DEVICE void run_epilogue_warp(const Block& block, int warp) {
  const Parameters& parameters = block.parameters;
  const DecodeSchedule& schedule = block.schedule();
  auto& shared = block.shared;
  const int thread = warp * 32 + block.lane;
  const int own_pairs = (ceil_div(schedule.tokens, 2) - block.rank + schedule.cluster_size - 1) >>
                        schedule.cluster_shift;
  std::uint32_t tiles = 0;
  int scaled_stage = -1;
  TokenShares<Block> shares;
  block.for_each_task([&](const Assignment& next) {
    const Task& work = next.task;
    const bool is_summed =
        kHasSums && work.is_finisher && parameters.stages[work.stage].peer_sum >= 0;
    if (!work.is_finisher) {
      next.slot.wait(shared.input_seen);
    } else if (work.kind == StageKind::kGemm) {
      if (thread == 0)
        shared.partials_filled.arrive_expecting(own_pairs * kPairBytes *
                                                (schedule.cluster_size - 1));
      __syncwarp();
      TaskRecord* record = ptx::pinned(thread == 0 ? block.record(next.ticket) : nullptr);
      if (is_summed) TileSum(block, work, thread).send([&] { shared.partials_filled.wait(tiles); });
      TileEpilogue epilogue(block, work, thread);
      next.slot.wait(shared.input_seen);
      epilogue.fetch_residual();
      const bool has_input_norm = parameters.stages[work.stage].input_squares != nullptr;
      if (has_input_norm && scaled_stage != work.stage) find_inverse_rms(block, work.stage, thread);
      scaled_stage = work.stage;
      if constexpr (Block::kHasExperts) {
        if (has_shares(block, work)) shares.find(block, work, thread);
      }
      delay_if_probed(parameters.probe, work.stage, next.ticket);
      if (is_summed) TileSum(block, work, thread).receive();
      epilogue.run(has_input_norm, block.is_poisoned(), [&] {
        shared.partials_filled.wait(tiles);
        mark(record, &TaskRecord::reduced_ns);
      });
      ++tiles;
    } else {
      next.slot.wait(shared.input_seen);
      delay_if_probed(parameters.probe, work.stage, next.ticket);
      run_row_pass(block, work, thread);
    }
    __syncwarp();
    shared.task_stored[next.slot.place].arrive_if(block.lane == 0);
    shared.partials_released.arrive_in(
        block.lane & (schedule.cluster_size - 1),
        work.is_finisher && work.kind == StageKind::kGemm && block.lane < schedule.cluster_size);
    if constexpr (kHasSums) {
      if (is_summed && thread == 0) end_parts(parameters.peers, 1, *parameters.missed_deadline);
      __syncwarp();
    }
  });
}

}  // namespace tilepipe::kernels::decode
