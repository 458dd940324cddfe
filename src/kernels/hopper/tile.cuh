// A GEMM task as the parts of the kernel see it. It is all that they know of each other.
#pragma once

#include <type_traits>

#include "kernels/hopper/block.cuh"

namespace tilepipe::kernels::hopper {

/// A fragment is 8 of the product's width, or four accumulators of each thread. Loops over them are
/// unrolled for the widest tile and skip what a narrower one lacks, so all widths share them.
inline constexpr int kChunkFragments = kChunkColumns / 8;
inline constexpr int kChunkAccumulators = kChunkFragments * 4;
inline constexpr int kMaxChunks = kMaxTileWidth / kChunkColumns;

struct Tile {
  TILEPIPE_DEVICE Tile(const Block& block, const Task& work)
      : block(block),
        work(work),
        stage(block.schedule().stages[work.stage]),
        operands(block.parameters.stages[work.stage]),
        is_swapped(block.config.swapping == Swapping::kOptional
                       ? block.schedule().is_swapped
                       : block.config.swapping == Swapping::kAlways),
        is_gated(block.config.has_layers && operands.gated) {}

  /// Those that have a part of the tile.
  TILEPIPE_DEVICE int warpgroups() const {
    if (!work.has_tile) return 0;
    return is_swapped || work.rows > kWarpgroupRows ? 2 : 1;
  }
  TILEPIPE_DEVICE int first_token() const {
    return block.config.is_ragged ? work.first_row : work.row_tile * block.schedule().tile_tokens;
  }
  TILEPIPE_DEVICE int first_column() const { return work.column_tile * stage.tile_columns.value; }
  /// One warpgroup's chunk of the output, or of an addend.
  TILEPIPE_DEVICE ptx::Box chunk_box(const CUtensorMap& map, int warpgroup, int chunk) const {
    const int along = chunk * operands.chunks.step;
    const int across = warpgroup * operands.chunks.warpgroup_step;
    return {&map, first_column() + (is_swapped ? across : along),
            first_token() + (is_swapped ? along : across)};
  }

  const Block& block;
  const Task& work;
  const StageSchedule& stage;
  const StageOperands& operands;
  bool is_swapped;
  bool is_gated;
};

/// The same for one math warp.
struct WarpTile : Tile {
  TILEPIPE_DEVICE WarpTile(const Block& block, const Task& work, int warp, bool is_warm_up)
      : Tile(block, work),
        warp(warp),
        lane(block.lane),
        is_warm_up(is_warm_up),
        has_part(warp / 4 < warpgroups()),
        is_active(has_part && (is_swapped || warp * kWarpRows < work.rows)) {}

  int warp;
  int lane;
  bool is_warm_up;  ///< See warm_up_task().
  bool has_part;    ///< Its warpgroup has a part of the tile.
  bool is_active;   ///< So has the warp itself.
};

/// A task's K range as one warpgroup sees it.
struct Product {
  int blocks;
  int slot_depth;
  int block_bytes;
  /// Where the 64-row operand and the wide one would lie in a K block at the ring's start.
  std::uint32_t rows_place;
  std::uint32_t wide_place;
  std::uint32_t keep;  ///< Adds to the accumulators rather than overwriting them.
  bool is_transposed;  ///< The weights are.
};

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

/// Calls `action` with the width as a compile-time constant, by bisection over the multiples of
/// kStep from kLow to kHigh.
template <int kStep, int kLow = kStep, int kHigh = kMaxTileWidth, typename Action>
TILEPIPE_DEVICE void with_width(int width, Action action) {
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

}  // namespace tilepipe::kernels::hopper
