// The math warps' loop over K, for a width that each task chooses at run time.
#pragma once

#include "kernels/chain/math_task.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels {

/// A task's K range as one warpgroup sees it.
struct Product {
  int blocks;
  int slot_depth;
  int block_bytes;
  /// Where the 64-row operand and the wide one would lie in a K block at the ring's start.
  std::uint32_t rows_place;
  std::uint32_t wide_place;
};

template <DType kDType, int kWidth, bool kTransposed>
__device__ __forceinline__ void multiply_as(const Product& product, RingReader& ring,
                                            ptx::Sums& sums) {
  constexpr int kStepK = 16;
  constexpr int kRowsStep = kStepK * kElementBytes / 16;
  constexpr int kWideStep = kTransposed ? kStepK * kBlockRowBytes / 16 : kRowsStep;

  std::uint32_t keep = 0;
  bool holds_previous = false;
  int left = product.blocks;
  ptx::pin(sums);
#pragma unroll 1
  for (;;) {
    std::uint32_t place = ring.take(product.slot_depth * product.block_bytes) / 16;
    int blocks = smaller(left, product.slot_depth);
    left -= blocks;
#pragma unroll 1
    do {
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kBlockK / kStepK; ++step) {
        ptx::wgmma<kDType, kWidth, kTransposed>(
            sums, ptx::operand_descriptor(product.rows_place + place + step * kRowsStep),
            ptx::operand_descriptor(product.wide_place + place + step * kWideStep),
            step > 0 ? 1 : keep);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      ring.release(/*age=*/1, holds_previous);
      holds_previous = false;

      keep = 1;
      place += product.block_bytes / 16;
    } while (--blocks > 0);
    if (left == 0) break;
    holds_previous = ring.is_next_filled();
    if (!holds_previous) {
      // When memory is the limit, holding a spent slot while waiting would starve it further.
      ptx::wgmma_wait<0>();
      ring.release();
      ring.wait_for_next();
    }
  }
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
}

/// Overwrites the first `product_width / 2` sums with the task's product.
template <DType kDType>
__device__ __forceinline__ void multiply(const MathTask& tile, RingReader& ring, ptx::Sums& sums) {
  const int blocks = tile.work.k_end - tile.work.k_begin;
  const int depth = tile.stage.plan.slot_depth;
  const int first_row = tile.warp / 4 * kWarpgroupRows;
  if (!tile.has_rows_from(first_row)) {
    ring.pass_over(ceil_div(blocks, depth), depth * tile.operands.block_bytes);
    return;
  }

  const std::uint32_t tokens = ptx::shared_address(tile.block.shared.ring);
  const std::uint32_t weights = tokens + tile.block.schedule().token_box_rows * kBlockRowBytes;
  const Product product{
      blocks, depth, tile.operands.block_bytes,
      ptx::operand_place((tile.is_swapped ? weights : tokens) + first_row * kBlockRowBytes),
      ptx::operand_place(tile.is_swapped ? tokens : weights)};
  // The wait follows the switch, so that the loop's code is fetched while the data is on its way.
  if (tile.operands.weight_form == WeightForm::kTransposed) {
    with_width<kBlockK>(tile.stage.product_width, [&](auto width) {
      ring.wait_for_next();
      multiply_as<kDType, width.value, true>(product, ring, sums);
    });
  } else {
    with_width<kTokenWidthStep>(tile.stage.product_width, [&](auto width) {
      ring.wait_for_next();
      multiply_as<kDType, width.value, false>(product, ring, sums);
    });
  }
  ring.release();
}

}  // namespace tilepipe::kernels
