// What the parts of a math warp's work have in common.
#pragma once

#include <type_traits>

#include "kernels/chain/block.cuh"

namespace tilepipe::kernels {

/// A "group" is 8 of the product's width, or four sums of each thread. Loops over the sums are
/// unrolled for the widest tile and skip what a narrower one lacks, so all widths share them.
inline constexpr int kChunkGroups = kChunkColumns / 8;
inline constexpr int kChunkSums = kChunkGroups * 4;
inline constexpr int kMaxChunks = kMaxTileWidth / kChunkColumns;

/// A task as one math warp sees it.
struct MathTask {
  __device__ __forceinline__ MathTask(const Block& block, const Task& work, int warp)
      : block(block),
        work(work),
        stage(block.stage(work)),
        operands(block.operands(work)),
        warp(warp),
        lane(block.lane),
        is_swapped(block.schedule().is_swapped),
        is_active(has_rows_from(warp * kWarpRows)) {}

  /// Whether the side that the warps share out has anything from this row on.
  [[nodiscard]] __device__ __forceinline__ bool has_rows_from(int row) const {
    return work.has_tile && (is_swapped || row < work.rows);
  }

  const Block& block;
  const Task& work;
  const StageSchedule& stage;
  const StageOperands& operands;
  int warp;
  int lane;
  bool is_swapped;
  bool is_active;
};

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

/// A math warp's side of the buffers through which chunks reach the store warp.
class ChunkWriter {
 public:
  __device__ __forceinline__ explicit ChunkWriter(const Block& block) : block_(block) {}

  /// Returns the address of the next buffer once it is free.
  __device__ __forceinline__ std::uint32_t acquire() const {
    const std::uint32_t buffer = count_ % kChunkBuffers;
    // The phase before the first counts as over.
    block_.shared.chunk_released[buffer].wait(count_ / kChunkBuffers - 1);
    return ptx::shared_address(block_.shared.chunks[buffer]);
  }

  __device__ __forceinline__ void hand_over() {
    block_.shared.chunk_filled[count_++ % kChunkBuffers].arrive_as_warp(block_.lane);
  }

 private:
  const Block& block_;
  std::uint32_t count_ = 0;
};

}  // namespace tilepipe::kernels
