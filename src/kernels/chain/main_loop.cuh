// The math warps' loop over K, for a tile width that each task chooses at run time.
#pragma once

#include <type_traits>

#include "kernels/chain/ring.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels {

/// Calls `action` with the width as a compile-time constant, by bisection over the multiples of
/// kStep from kLow to kHigh.
template <int kStep, int kLow = kStep, int kHigh = kMaxTileWidth, typename Action>
__device__ __forceinline__ void with_width(int width, Action action) {
  if constexpr (kLow == kHigh) {
    action(std::integral_constant<int, kLow>{});
  } else {
    constexpr int kMiddle = (kLow + kHigh) / 2 / kStep * kStep;
    if (width <= kMiddle) {
      with_width<kStep, kLow, kMiddle>(width, action);
    } else {
      with_width<kStep, kMiddle + kStep, kHigh>(width, action);
    }
  }
}

/// A task's K range as one warpgroup sees it. All of it is uniform.
struct Product {
  int blocks;
  int slot_depth;
  int block_bytes;
  int token_offset;  ///< Within a K block.
  int weight_offset;
};

template <DType kDType, int kWidth, bool kTransposed>
__device__ __forceinline__ void multiply_as(const Block& block, const Product& product,
                                            RingCursor& ring, ptx::Sums& sums) {
  constexpr int kStepK = 16;
  // Descriptors count in units of 16 bytes.
  constexpr int kTokenStep = kStepK * kElementBytes / 16;
  constexpr int kWeightStep = kTransposed ? kStepK * kBlockRowBytes / 16 : kTokenStep;
  SharedStorage& shared = block.shared;

  std::uint32_t keep = 0;
  bool holds_previous = false;
  int left = product.blocks;
  ptx::pin(sums);
#pragma unroll 1
  do {
    const int blocks = smaller(left, product.slot_depth);
    left -= blocks;
    const Slot slot = ring.advance(blocks * product.block_bytes);
    slot.filled(shared).wait(slot.phase());
    int i = 0;
#pragma unroll 1
    do {
      const std::uint32_t start = slot.address(shared) + i * product.block_bytes;
      const std::uint64_t tokens = ptx::operand_descriptor(start + product.token_offset);
      const std::uint64_t weights = ptx::operand_descriptor(start + product.weight_offset);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kBlockK / kStepK; ++step) {
        ptx::wgmma<kDType, kWidth, kTransposed>(sums, tokens + step * kTokenStep,
                                                weights + step * kWeightStep, step > 0 ? 1 : keep);
      }
      ptx::wgmma_commit();
      keep = 1;
      ptx::wgmma_wait<1>();
      if (holds_previous) release(block, slot.number - 1);
      holds_previous = false;
    } while (++i < blocks);
    // When memory is the limit, holding a spent slot until the next arrives would starve it
    // further.
    const Slot following{ring.number, 0};
    holds_previous =
        left > 0 && __all_sync(~0U, following.filled(shared).has_passed(following.phase()));
    if (!holds_previous) {
      ptx::wgmma_wait<0>();
      release(block, slot.number);
    }
  } while (left > 0);
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
}

/// Overwrites the first `width / 2` sums with the product.
template <DType kDType>
__device__ __forceinline__ void multiply(const Block& block, const Product& product, int width,
                                         bool transposed, RingCursor& ring, ptx::Sums& sums) {
  if (transposed) {
    with_width<kBlockK>(width, [&](auto constant) {
      multiply_as<kDType, constant.value, true>(block, product, ring, sums);
    });
  } else {
    with_width<kTileWidthStep>(width, [&](auto constant) {
      multiply_as<kDType, constant.value, false>(block, product, ring, sums);
    });
  }
}

/// For a warpgroup with no rows in this tile: it only keeps the ring moving.
__device__ __forceinline__ void pass_over(const Block& block, const Product& product,
                                          RingCursor& ring) {
  for (int left = product.blocks; left > 0; left -= product.slot_depth) {
    const Slot slot = ring.advance(smaller(left, product.slot_depth) * product.block_bytes);
    slot.filled(block.shared).wait(slot.phase());
    __syncwarp();
    release(block, slot.number);
  }
}

}  // namespace tilepipe::kernels
