// Quantises a tile's values for the next layer. A chunk is 128 columns, with a scale for each
// token.
#pragma once

#include "core/fp8.hpp"
#include "kernels/chain/math_task.cuh"
#include "kernels/element.cuh"

namespace tilepipe::kernels {

inline constexpr int kFp8ChunkSums = kTokenScaleValues / 2;

/// Straight to global memory. The store warp publishes them with the chunk that is handed over
/// next.
__device__ __forceinline__ void store_token_scale(const MathTask& tile, int chunk, int row,
                                                  float scale, bool is_wanted) {
  const Block& block = tile.block;
  const int column = block.first_column(tile.work) + chunk * kTokenScaleValues;
  const auto store = [&](const TokenScales& scales, int first_column) {
    const int number = (column - first_column) / kTokenScaleValues;
    float* target = scales.data + number * scales.stride + block.first_token(tile.work) + row;
    if (is_wanted && row < tile.work.rows) __stcg(target, scale);
  };
  if (column >= tile.stage.outputs) return;
  if (block.links != nullptr) {
    const LinkedStage& stage = block.links->stages[tile.work.stage];
#pragma unroll 1
    for (int index = stage.first_outlet; index < stage.end_outlet; ++index) {
      const LinkedOutlet& outlet = block.links->outlets[index];
      const int first = outlet.first_block * kLinkColumns;
      if (column >= first && column < first + outlet.block_count * kLinkColumns)
        store(outlet.scales, first);
    }
    if (stage.first_outlet < stage.end_outlet) return;
  }
  store(block.scales[tile.work.stage].output, 0);
}

/// `values` are this thread's kFp8ChunkSums of the chunk.
__device__ __forceinline__ void write_fp8_chunk(const MathTask& tile, ChunkWriter& writer,
                                                int chunk, const float* values) {
  float peaks[2][4] = {};  // Four for each row, so that no maximum waits for the one before.
#pragma unroll
  for (int i = 0; i < kFp8ChunkSums; ++i) {
    float& peak = peaks[i / 2 % 2][i / 4 % 4];
    peak = fmaxf(peak, fabsf(values[i]));
  }
  float scales[2];
  float inverses[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float peak = fmaxf(fmaxf(peaks[row][0], peaks[row][1]), fmaxf(peaks[row][2], peaks[row][3]));
    peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, 1));
    scales[row] = fp8::token_scale(fmaxf(peak, __shfl_xor_sync(~0U, peak, 2)));
    inverses[row] = reciprocal_of_scale(scales[row]);
  }

  const int row = tile.warp % 4 * kWarpRows + tile.lane / 4;
  const std::uint32_t first =
      writer.acquire() + row * kBlockRowBytes + tile.lane / 4 * 16 + tile.lane % 4 * 2;
#pragma unroll
  for (int pair = 0; pair < kFp8ChunkSums / 2; ++pair) {
    const int group = pair / 2;
    const float inverse = inverses[pair % 2];
    ptx::store_shared((first ^ group / 2 * 16) + group % 2 * 8 + pair % 2 * 8 * kBlockRowBytes,
                      pack_e4m3(values[2 * pair] * inverse, values[2 * pair + 1] * inverse));
  }
  ptx::fence_shared_for_tma();  // In each writing thread, before the barrier.
  const int half = tile.lane % 2;
  store_token_scale(tile, chunk, tile.warp * kWarpRows + half * 8 + tile.lane / 4,
                    half == 0 ? scales[0] : scales[1], tile.lane % 4 < 2 && !tile.is_rehearsal);
  writer.hand_over(!tile.is_rehearsal);
}

}  // namespace tilepipe::kernels
