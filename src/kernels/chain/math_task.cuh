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
  __device__ __forceinline__ MathTask(const Block& block, const Task& work, int warp,
                                      bool is_rehearsal)
      : block(block),
        work(work),
        stage(block.stage(work)),
        operands(block.operands(work)),
        warp(warp),
        lane(block.lane),
        is_rehearsal(is_rehearsal),
        is_swapped(block.is_swapped()),
        is_gated(block.is_gated(work)),
        has_part(warp / 4 < block.warpgroups(work)),
        is_active(has_part && (is_swapped || warp * kWarpRows < work.rows)) {}

  const Block& block;
  const Task& work;
  const StageSchedule& stage;
  const StageOperands& operands;
  int warp;
  int lane;
  bool is_rehearsal;  ///< See rehearsal_of().
  bool is_swapped;
  bool is_gated;
  bool has_part;   ///< Its warpgroup has a part of the tile.
  bool is_active;  ///< So has the warp itself.
};

/// A task's K range as one warpgroup sees it.
struct Product {
  int blocks;
  int slot_depth;
  int block_bytes;
  /// Where the 64-row operand and the wide one would lie in a K block at the ring's start.
  std::uint32_t rows_place;
  std::uint32_t wide_place;
  std::uint32_t keep;  ///< Adds to the sums rather than overwriting them.
};

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

/// Calls `action` with the format as a compile-time constant.
template <typename Action>
__device__ __forceinline__ void with_format(Fp8Format format, Action action) {
  if (format == Fp8Format::kE4M3) {
    action(Constant<Fp8Format::kE4M3>{});
  } else {
    action(Constant<Fp8Format::kE5M2>{});
  }
}

/// Calls `action` with the width as a compile-time constant, by bisection over the multiples of
/// kStep from kLow to kHigh.
template <int kStep, int kLow = kStep, int kHigh = kMaxTileWidth, typename Action>
__device__ __forceinline__ void with_width(int width, Action action) {
  if constexpr (kLow == kHigh) {
    action(Constant<kLow>{});
  } else {
    constexpr int kMiddle = (kLow + kHigh) / 2 / kStep * kStep;
    if (width <= kMiddle) {
      with_width<kStep, kLow, kMiddle>(width, action);
    } else {
      with_width<kStep, kMiddle + kStep, kHigh>(width, action);
    }
  }
}

/// A math warp's side of the buffers through which chunks reach the store warp. A task's chunks
/// take the buffers in turn, all of the first warpgroup's before the second's.
class ChunkWriter {
 public:
  __device__ __forceinline__ explicit ChunkWriter(const Block& block) : block_(block) {}

  /// Every math warp calls this for every task, with the chunks that a warpgroup has.
  __device__ __forceinline__ void begin(const MathTask& tile, int count) {
    if (tile.is_rehearsal) return;
    next_ = end_ + tile.warp / 4 * count;
    end_ += block_.warpgroups(tile.work) * count;
  }

  /// Returns the address of the next buffer once it is free.
  __device__ __forceinline__ std::uint32_t acquire() const {
    ptx::wait_for_count(block_.shared.chunks_released, next_ + 1 - block_.chunk_buffers());
    return ptx::shared_address(block_.shared.chunks[next_ % block_.chunk_buffers()]);
  }

  __device__ __forceinline__ void hand_over(bool is_due = true) {
    if (!is_due) return;
    block_.shared.chunk_filled[next_++ % block_.chunk_buffers()].arrive_as_warp(block_.lane);
  }

 private:
  const Block& block_;
  std::uint32_t next_ = 0;
  std::uint32_t end_ = 0;  ///< The chunks of all tasks so far, of both warpgroups.
};

}  // namespace tilepipe::kernels
