// The math warps' loop over K, for a width that each task chooses at run time.
#pragma once

#include "kernels/chain/fp8_loop.cuh"
#include "kernels/chain/math_task.cuh"
#include "kernels/chain/mxfp8_loop.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels {

template <DType kDType, Form kForm, int kWidth, bool kTransposed>
__device__ __forceinline__ void multiply_as(const Product& product, RingReader& ring,
                                            ptx::Sums& sums) {
  constexpr int kStepK = 16;
  constexpr int kRowsStep = kStepK * kElementBytes / 16;
  constexpr int kWideStep = kTransposed ? kStepK * kBlockRowBytes / 16 : kRowsStep;

  std::uint32_t keep = product.keep;
  bool holds_previous = false;
  int left = product.blocks;
  ptx::pin(sums);
#pragma unroll 1
  for (;;) {
    std::uint32_t place = ring.take(product.slot_depth * product.block_bytes) / 16;
    // Gathered tokens were not written by TMA, but wgmma reads as TMA does.
    if constexpr (kForm == Form::kExperts) ptx::fence_shared_for_tma();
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

template <DType kDType, Form kForm>
__device__ __forceinline__ void multiply_16_bit(const MathTask& tile, const Product& product,
                                                RingReader& ring, ptx::Sums& sums) {
  // The wait follows the switch, so that the loop's code is fetched while the data is on its way.
  if (tile.block.weight_form(tile.work) == WeightForm::kTransposed) {
    with_width<kBlockK>(tile.stage.product_width, [&](auto width) {
      ring.wait_for_next();
      multiply_as<kDType, kForm, width.value, true>(product, ring, sums);
    });
  } else {
    with_width<kForm == Form::kChain ? kTokenWidthStep : kChunkColumns>(
        tile.stage.product_width, [&](auto width) {
          ring.wait_for_next();
          multiply_as<kDType, kForm, width.value, false>(product, ring, sums);
        });
  }
  ring.release();
}

/// Puts the task's product in the first `product_width / 2` sums. With quantised weights they must
/// be zeros.
template <typename Kind>
__device__ __forceinline__ void multiply(const MathTask& tile, std::uint32_t task_number,
                                         RingReader& ring, ptx::Sums& sums) {
  const int blocks = tile.work.k_end - tile.work.k_begin;
  const int depth = tile.stage.plan.slot_depth;
  const int first_row = tile.warp / 4 * kWarpgroupRows;
  if (!tile.has_part) {
    ring.pass_over(ceil_div(blocks, depth), depth * tile.operands.block_bytes);
    return;
  }

  const std::uint32_t tokens = ptx::shared_address(tile.block.shared.ring);
  const std::uint32_t weights = tokens + tile.block.weight_offset();
  // The second warpgroup stops short of the last slots until the first is through them.
  const int late_blocks =
      ((blocks - 1) & (depth - 1)) + 1 + (tile.stage.plan.stagger_slots - 1) * depth;
  const bool pauses = Kind::kPrecision != Precision::kMxfp8 && first_row > 0 && late_blocks > 0 &&
                      late_blocks < blocks;
  Product product{
      pauses ? blocks - late_blocks : blocks,
      depth,
      tile.operands.block_bytes,
      ptx::operand_place((tile.is_swapped ? weights : tokens) + first_row * kBlockRowBytes),
      ptx::operand_place(tile.is_swapped ? tokens : weights),
      0};
#pragma unroll 1
  for (;;) {
    if constexpr (Kind::kPrecision == Precision::kFp8) {
      multiply_fp8<Kind::kForm>(tile, product, ring, sums);
    } else if constexpr (Kind::kPrecision == Precision::kMxfp8) {
      multiply_mxfp8<Kind::kForm>(tile, product, ring, sums);
    } else {
      multiply_16_bit<Kind::Element::kDType, Kind::kForm>(tile, product, ring, sums);
    }
    if (!pauses || product.keep != 0) break;
    ptx::wait_for_count(tile.block.shared.leader_products, task_number);
    product.blocks = late_blocks;
    product.keep = 1;
  }
  if (tile.warp == 0) ptx::set_count(tile.block.shared.leader_products, task_number);
}

}  // namespace tilepipe::kernels
