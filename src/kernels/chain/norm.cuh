// A chain's first stage, if it has a norm or FP8 activations. Only the math warps take part, so the
// weight loader moves on and fills the ring meanwhile.
#pragma once

#include "kernels/chain/block.cuh"
#include "kernels/row_norm.cuh"

namespace tilepipe::kernels {

/// Returns the first assignment that is not the norm's. No sums are live yet.
template <typename Kind>
__device__ __forceinline__ Assignment run_norm_tasks(const Block& block, Mailbox& mailbox,
                                                     int warp) {
  static_assert(kNormWarps == kMathWarps);
  const ChainParameters& parameters = block.parameters;
  for (;;) {
    const Assignment next = mailbox.take_as_warp(block.lane);
    if (!block.normalizes(next.task)) return next;
    if (!next.task.has_tile) continue;
    const int row_shift = parameters.norm.row_shift;
    RowNormalizer<typename Kind::Element, Kind::kPrecision == Precision::kFp8>(
        block.dtype, parameters.norm.operands, next.task.row_tile << row_shift, row_shift, warp,
        block.lane)
        .run(block.shared.norm_totals);
    meet_norm_warps();
    const bool is_dropped = block.instrumented && next.ticket == parameters.probe.dropped_ticket;
    if (warp == 0 && block.lane == 0 && !is_dropped) {
      publish(parameters.signals.flags[norm_flag(block.schedule(), next.task.row_tile)],
              next.epoch);
    }
    __syncwarp();
  }
}

}  // namespace tilepipe::kernels
