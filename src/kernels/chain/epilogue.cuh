// What the math warps do with a tile's sums: add or hand over split sums, then bias, activation,
// gate and residual, all in FP32, with one rounding at the end.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/activation.hpp"
#include "kernels/chain/main_loop.cuh"
#include "kernels/element.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

template <DType kDType>
__device__ __forceinline__ std::uint32_t pack(float low, float high) {
  if constexpr (kDType == DType::kBFloat16) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | std::uint32_t{pair.y} << 16;
  } else {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | std::uint32_t{pair.y} << 16;
  }
}

/// One warp's epilogue. A "group" is 8 columns, or four sums of each thread. Loops over the sums
/// are unrolled for the widest tile and skip what a narrower one lacks, so all widths share them.
template <DType kDType>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Block& block, const Task& work, int warp,
                                      RingCursor& ring, std::uint32_t& chunk_count)
      : block_(block),
        work_(work),
        stage_(block.stage(work)),
        operands_(block.operands(work)),
        warp_(warp),
        is_active_(work.has_tile && warp * kWarpRows < work.rows),
        ring_(ring),
        chunk_count_(chunk_count) {}

  /// Call before the main loop, which hides the loads.
  __device__ __forceinline__ void fetch_bias() {
    if (!has_bias()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = bias_place(half);
      const bool is_gate = operands_.gated && place < stage_.tile_columns;
      const Bias& bias = is_gate ? block_.parameters.gate_bias : operands_.bias;
      const int column = work_.column_tile * stage_.tile_columns +
                         (operands_.gated && !is_gate ? place - stage_.tile_columns : place);
      if (bias.values != nullptr && column < stage_.outputs) {
        bias_bits_[half] = __ldcg(bias.values + column * bias.stride);
      }
    }
    __syncwarp();
  }

  /// In the order of the pieces, so the result does not depend on timing.
  __device__ __forceinline__ void add_partials(ptx::Sums& sums) {
    const int stride = block_.schedule().partial_rows * 2;  // In float4, from group to group.
#pragma unroll 1
    for (int split = 0; split < work_.split; ++split) {
#pragma unroll
      for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
        if (chunk >= partial_slots_per_piece(stage_)) break;
        const Slot slot = next_slot(partial_slot_bytes(block_));
        if (is_active_) {
          const auto* source =
              reinterpret_cast<const float4*>(block_.shared.ring + slot.offset) + thread();
#pragma unroll
          for (int group = 0; group < kChunkGroups; ++group) {
            const float4 addend = source[group * stride];
            float* target = sums + chunk * kChunkSums + group * 4;
            target[0] += addend.x, target[1] += addend.y;
            target[2] += addend.z, target[3] += addend.w;
          }
        }
        release_after_reading(slot);
      }
    }
  }

  __device__ __forceinline__ void spoil_if_poisoned(ptx::Sums& sums) const {
    if (ptx::uniform(block_.shared.poisoned) == 0) return;
#pragma unroll
    for (float& sum : sums) sum = __int_as_float(0x7FFFFFFF);
    ptx::pin(sums);  // Keeps this a branch rather than 128 selects.
  }

  /// The sums keep their register order, so both this store and the finisher's read are dense.
  __device__ __forceinline__ void store_partial(const ptx::Sums& sums) {
    if (!work_.has_tile) return;
    if (is_active_) {
      const int stride = block_.schedule().partial_rows * 2;
      auto* target =
          reinterpret_cast<float4*>(block_.parameters.partials +
                                    partial_offset(block_.schedule(), work_, work_.split)) +
          thread();
#pragma unroll
      for (int group = 0; group < kMaxTileWidth / 8; ++group) {
        if (group % 2 == 0 && group * 8 >= stage_.plan.tile_width) break;
        const float* source = sums + group * 4;
        __stcg(target + group * stride, {source[0], source[1], source[2], source[3]});
      }
    }
    acquire_chunk();  // An empty chunk tells the store warp to publish.
    hand_over_chunk();
  }

  __device__ __forceinline__ void store_output(ptx::Sums& sums) {
    if (has_bias()) add_bias(sums);
    if (operands_.gated && is_active_) move_up_half(sums);
    store_chunks<0>(sums);
  }

 private:
  static constexpr int kChunkGroups = kChunkColumns / 8;
  static constexpr int kChunkSums = kChunkGroups * 4;
  static constexpr int kMaxChunks = kMaxTileWidth / kChunkColumns;
  static constexpr int kUpHalf = 64;  ///< Where a gated tile's up sums are moved to.

  [[nodiscard]] __device__ __forceinline__ int thread() const {
    return warp_ * 32 + block_.lane;
  }
  [[nodiscard]] __device__ __forceinline__ int warpgroup() const {
    return warp_ / 4;
  }
  [[nodiscard]] __device__ __forceinline__ int bias_place(int half) const {
    return thread() % 128 + half * 128;
  }

  /// The same for all warps of a warpgroup.
  [[nodiscard]] __device__ __forceinline__ bool has_bias() const {
    const bool is_given = operands_.bias.values != nullptr ||
                          (operands_.gated && block_.parameters.gate_bias.values != nullptr);
    return is_given && work_.is_finisher && work_.has_tile;
  }

  __device__ __forceinline__ Slot next_slot(int bytes) {
    const Slot slot = ring_.advance(bytes);
    slot.filled(block_.shared).wait(slot.phase());
    return slot;
  }

  __device__ __forceinline__ void release_after_reading(const Slot& slot) const {
    ptx::fence_shared_for_tma();  // The refill must not overtake these plain loads.
    __syncwarp();
    release(block_, slot.number);
  }

  __device__ __forceinline__ std::uint32_t acquire_chunk() {
    const std::uint32_t buffer = chunk_count_ % kChunkBuffers;
    // The phase before the first counts as over.
    block_.shared.chunk_released[buffer].wait(chunk_count_ / kChunkBuffers - 1);
    return ptx::shared_address(block_.shared.chunks[buffer]);
  }

  __device__ __forceinline__ void hand_over_chunk() {
    block_.shared.chunk_filled[chunk_count_++ % kChunkBuffers].arrive_as_warp(block_.lane);
  }

  __device__ __forceinline__ void add_bias(ptx::Sums& sums) const {
    float* table = block_.shared.bias[warpgroup()];
    ptx::sync_warpgroup(warpgroup());  // The other warps have read the previous tile's bias.
#pragma unroll
    for (int half = 0; half < 2; ++half) table[bias_place(half)] = widen(kDType, bias_bits_[half]);
    ptx::sync_warpgroup(warpgroup());
    if (!is_active_) return;
#pragma unroll
    for (int group = 0; group < kMaxTileWidth / 8; ++group) {
      if (group % kChunkGroups == 0 && group * 8 >= stage_.plan.tile_width) break;
      const float2 bias = reinterpret_cast<const float2*>(table)[group * 4 + block_.lane % 4];
      float* target = sums + group * 4;
      target[0] += bias.x, target[1] += bias.y;
      target[2] += bias.x, target[3] += bias.y;
    }
  }

  /// Puts each up sum at a fixed distance from its gate sum, whatever the width.
  __device__ __forceinline__ void move_up_half(ptx::Sums& sums) const {
    with_width<kTileWidthStep>(stage_.plan.tile_width, [&](auto width) {
      constexpr int kHalf = width.value / 4;
#pragma unroll
      for (int i = kHalf - 1; i >= 0; --i) sums[kUpHalf + i] = sums[kHalf + i];
      ptx::pin(sums);
    });
  }

  template <int kChunk>
  __device__ __forceinline__ void store_chunks(ptx::Sums& sums) {
    float values[kChunkSums];
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) values[i] = sums[kChunk * kChunkSums + i];
    if (is_active_) {
      apply_activation(values);
      if constexpr (kChunk * kChunkSums < kUpHalf) {
        if (operands_.gated) {
#pragma unroll
          for (int i = 0; i < kChunkSums; ++i) values[i] *= sums[kUpHalf + kChunk * kChunkSums + i];
        }
      }
    }
    if (block_.adds_residual(work_)) add_residual(values);
    if (work_.has_tile) {
      const std::uint32_t buffer = acquire_chunk();
      if (is_active_) write_chunk(values, buffer, stage_.tile_columns - kChunk * kChunkColumns);
      hand_over_chunk();
    }
    if constexpr (kChunk + 1 < kMaxChunks) {
      if (kChunk + 1 < output_chunks(stage_)) store_chunks<kChunk + 1>(sums);
    }
  }

  template <Activation kActivation>
  __device__ __forceinline__ static void apply(float (&values)[kChunkSums]) {
#pragma unroll
    for (float& value : values) value = activate<kActivation>(value);
  }

  __device__ __forceinline__ void apply_activation(float (&values)[kChunkSums]) const {
    const Activation activation = operands_.activation;
    if (activation == Activation::kIdentity) return;
    if (activation == Activation::kSilu) return apply<Activation::kSilu>(values);
    if (activation == Activation::kGeluTanh) return apply<Activation::kGeluTanh>(values);
    if (activation == Activation::kRelu) return apply<Activation::kRelu>(values);
    if (activation == Activation::kRelu2) return apply<Activation::kRelu2>(values);
    apply<Activation::kGelu>(values);
  }

  /// The row whose address this lane supplies when two groups move as four 8 x 8 matrices.
  [[nodiscard]] __device__ __forceinline__ int matrix_row() const {
    return warp_ * kWarpRows + block_.lane % kWarpRows;
  }
  [[nodiscard]] __device__ __forceinline__ int matrix_group(int pair) const {
    return pair * 2 + block_.lane / kWarpRows;
  }
  [[nodiscard]] __device__ __forceinline__ int swizzled_offset(int pair) const {
    return matrix_row() * kBlockRowBytes + (matrix_group(pair) ^ block_.lane % 8) * 16;
  }

  __device__ __forceinline__ void add_residual(float (&values)[kChunkSums]) {
    const Slot slot = next_slot(residual_slot_bytes(block_));
    if (is_active_) {
#pragma unroll
      for (int pair = 0; pair < kChunkGroups / 2; ++pair) {
        std::uint32_t packed[4];
        ptx::load_matrices(slot.address(block_.shared) + swizzled_offset(pair), packed);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[pair * 8 + 2 * i] += widen(kDType, packed[i] & 0xFFFF);
          values[pair * 8 + 2 * i + 1] += widen(kDType, packed[i] >> 16);
        }
      }
    }
    release_after_reading(slot);
  }

  /// A whole chunk is swizzled. A narrower one is dense, and its missing groups go to the buffer's
  /// last bytes, which it never reaches.
  __device__ __forceinline__ void write_chunk(const float (&values)[kChunkSums],
                                              std::uint32_t buffer, int columns) const {
#pragma unroll
    for (int pair = 0; pair < kChunkGroups / 2; ++pair) {
      int offset = swizzled_offset(pair);
      if (columns < kChunkColumns) {
        const int column = matrix_group(pair) * 8;
        offset = column < columns ? (matrix_row() * columns + column) * kElementBytes
                                  : kChunkBytes - 16 * (block_.lane + 1);
      }
      std::uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        packed[i] = pack<kDType>(values[pair * 8 + 2 * i], values[pair * 8 + 2 * i + 1]);
      }
      ptx::store_matrices(buffer + offset, packed);
    }
    ptx::fence_shared_for_tma();  // In each writing thread, before the barrier.
  }

  const Block& block_;
  const Task& work_;
  const StageSchedule& stage_;
  const StageOperands& operands_;
  int warp_;
  bool is_active_;  ///< This warp's 16 rows hold at least one token.
  RingCursor& ring_;
  std::uint32_t& chunk_count_;
  std::uint16_t bias_bits_[2] = {};
};

}  // namespace tilepipe::kernels
