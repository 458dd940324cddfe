// How the pieces of a split K hand their FP32 sums to the finisher. The sums keep their register
// order in memory, so both the store and the finisher's read are dense.
#pragma once

#include "kernels/chain/math_task.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels {

/// A vector's registers are in order, so this order puts each sum of the FP8 loop in another bank
/// of the register file than the value that is added to it. That speeds the loop up by an eighth.
template <typename Kind>
inline constexpr int kFlip = Kind::kPrecision == Precision::kFp8 ? 1 : 0;

/// The float4s from one group to the next: one for each thread of the active warps.
__device__ __forceinline__ int partial_group_stride(const MathTask& tile) {
  return tile.block.schedule().partial_rows / kWarpRows * 32;
}

template <typename Kind>
__device__ __forceinline__ void store_partial(const MathTask& tile, ChunkWriter& chunks,
                                              const ptx::Sums& sums) {
  chunks.begin(tile, 1);
  if (!tile.has_part) return;
  if (tile.is_active) {
    float* piece = tile.block.parameters.partials +
                   partial_offset(tile.block.schedule(), tile.work, tile.work.split);
    float4* target = reinterpret_cast<float4*>(piece) + tile.warp * 32 + tile.lane;
    const int stride = partial_group_stride(tile);
    const int groups = tile.stage.product_width / 8;
#pragma unroll
    for (int group = 0; group < Kind::kSums / 4; ++group) {
      if (group % kChunkGroups == 0 && group >= groups) break;
      const float* source = sums + group * 4;
      if (group < groups)
        __stcg(target + group * stride, {source[kFlip<Kind>], source[1 ^ kFlip<Kind>],
                                         source[2 ^ kFlip<Kind>], source[3 ^ kFlip<Kind>]});
    }
  }
  chunks.acquire();  // An empty chunk tells the store warp to publish.
  chunks.hand_over();
}

/// In the order of the pieces, so the result does not depend on timing.
template <typename Kind>
__device__ __forceinline__ void add_partials(const MathTask& tile, RingReader& ring,
                                             ptx::Sums& sums) {
  const int slots = partial_slots_per_piece(tile.stage);
  const int slot_bytes = partial_slot_bytes(tile.block);
  if (!tile.is_active) return ring.pass_over(tile.work.split * slots, slot_bytes);
  const int stride = partial_group_stride(tile);
#pragma unroll 1
  for (int split = 0; split < tile.work.split; ++split) {
#pragma unroll
    for (int chunk = 0; chunk < Kind::kSums / kChunkSums; ++chunk) {
      if (chunk >= slots) break;
      if (!tile.is_rehearsal) ring.wait_for_next();
      const auto* source =
          reinterpret_cast<const float4*>(tile.block.shared.ring + ring.take(slot_bytes)) +
          tile.warp * 32 + tile.lane;
#pragma unroll
      for (int group = 0; group < kChunkGroups; ++group) {
        const float4 addend = source[group * stride];
        float* target = sums + chunk * kChunkSums + group * 4;
        target[kFlip<Kind>] += addend.x;
        target[1 ^ kFlip<Kind>] += addend.y;
        target[2 ^ kFlip<Kind>] += addend.z;
        target[3 ^ kFlip<Kind>] += addend.w;
      }
      ring.release_after_reading(!tile.is_rehearsal);
    }
  }
}

}  // namespace tilepipe::kernels
