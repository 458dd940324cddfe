// FP8 weights with a scale for each row. It multiplies the finished sums of the row's column.
#pragma once

#include "kernels/chain/math_task.cuh"
#include "kernels/chain/scale_loaders.cuh"
#include "kernels/ptx/prefetch.cuh"

namespace tilepipe::kernels {

__device__ __forceinline__ bool has_row_scales(const MathTask& tile) {
  return (tile.block.scales[tile.work.stage].weight.is_per_row ||
          (tile.is_gated && tile.block.gate_scales->is_per_row)) &&
         tile.work.is_finisher && tile.is_active;
}

/// The main loop has no registers to hold them, so they only move to L2 before it.
__device__ __forceinline__ void prefetch_row_scales(const MathTask& tile) {
  if (!has_row_scales(tile)) return;
  const WeightRow row(tile.block, tile.work, tile.lane * (kMaxTileWidth / 32));
  if (row.source.is_per_row) ptx::prefetch_line(row.scales<float>(0));
  __syncwarp();
}

/// Each lane fetches two adjacent scales of every 64.
__device__ __forceinline__ void apply_row_scales(const MathTask& tile, ptx::Sums& sums) {
  if (!has_row_scales(tile)) return;
  float scales[kMaxChunks][2];
#pragma unroll
  for (int i = 0; i < 2 * kMaxChunks; ++i) {
    const WeightRow row(tile.block, tile.work, i / 2 * kChunkColumns + tile.lane * 2 + i % 2);
    scales[i / 2][i % 2] = __ldcg(row.source.is_per_row ? row.scales<float>(0) : &kUnitScale);
  }
#pragma unroll
  for (int group = 0; group < kMaxTileWidth / 8; ++group) {
    if (group % kChunkGroups == 0 && group * 8 >= tile.stage.product_width) break;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = __shfl_sync(~0U, scales[group / kChunkGroups][i],
                                      group % kChunkGroups * 4 + tile.lane % 4);
      sums[group * 4 + i] *= scale;
      sums[group * 4 + 2 + i] *= scale;
    }
  }
}

}  // namespace tilepipe::kernels
