// How a tile leaves the math warps: in chunks, through buffers that the store warp empties.
#pragma once

#include "kernels/hopper/tile.cuh"

namespace tilepipe::kernels::hopper {

/// Which 16 bytes of a chunk a lane addresses in each of its parts, which are four 8 x 8 matrices.
struct ChunkLayout {
  static constexpr int kParts = 4;

  TILEPIPE_DEVICE ChunkLayout(const WarpTile& tile, int lane) {
    const int warp = tile.warp % 4;
    const auto swizzled = [&](int row, int fragment) {
      return row * kBlockRowBytes + (fragment ^ lane % 8) * 16;
    };
    if (tile.is_swapped) {
      // Rows are tokens. With a gate they are half as wide, and dense.
      const bool gated = tile.is_gated;
      const int first = gated ? (lane * 4 + warp) * 16
                              : swizzled(lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        tail_offsets[part] = offsets[part] = first + part * (kChunkBytes / kParts);
      }
      return;
    }
    // A narrower chunk is dense. Its missing fragments go to the buffer's end, which it never
    // reaches.
    const int tail_fragments = tile.stage.tile_columns.value % kChunkColumns / 8;
    const int row = warp * kWarpRows + lane % 16;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int fragment = part * 2 + lane / 16;
      offsets[part] = swizzled(row, fragment);
      tail_offsets[part] = fragment < tail_fragments ? (row * tail_fragments + fragment) * 16
                                                     : kChunkBytes - 16 * (lane + 1);
    }
  }

  int offsets[kParts];
  int tail_offsets[kParts];
};

/// A task's chunks take the buffers in turn, all of the first warpgroup's before the second's.
class ChunkWriter {
 public:
  TILEPIPE_DEVICE explicit ChunkWriter(const Block& block) : block_(block) {}

  /// Every math warp calls this for every task, with the chunks that a warpgroup has.
  TILEPIPE_DEVICE void begin(const WarpTile& tile, int count) {
    if (tile.is_warm_up) return;
    next_ = end_ + tile.warp / 4 * count;
    end_ += tile.warpgroups() * count;
  }

  /// Returns the address of the next buffer once it is free.
  TILEPIPE_DEVICE std::uint32_t acquire() const {
    ptx::wait_for_count(block_.shared.chunks_released, next_ + 1 - block_.chunk_buffers());
    return ptx::shared_address(block_.shared.chunks[next_ % block_.chunk_buffers()]);
  }

  TILEPIPE_DEVICE void hand_over(bool is_due = true) {
    if (!is_due) return;
    block_.shared.chunk_filled[next_++ % block_.chunk_buffers()].arrive_as_warp(block_.lane);
  }

 private:
  const Block& block_;
  std::uint32_t next_ = 0;
  std::uint32_t end_ = 0;  ///< The chunks of all tasks so far, of both warpgroups.
};

}  // namespace tilepipe::kernels::hopper
