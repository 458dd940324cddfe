// The loop over K for MXFP8 weights and 16-bit tokens. Hopper has no instruction for them, so each
// thread expands its weights in registers, where wgmma can take its 64-row operand from.
//
// BF16 has the range of the scales, so they go into the weights. FP16 has not: there each 32 of K
// are multiplied unscaled into sums of their own, which are then scaled in FP32.
#pragma once

#include "core/scales.hpp"
#include "kernels/chain/math_task.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/element.cuh"
#include "kernels/ptx/wgmma_fp8.cuh"

namespace tilepipe::kernels {

template <Form kForm, DType kDType, Fp8Format kFormat, int kWidth>
class Mxfp8Loop {
 public:
  /// A thread's two rows are those of two columns, or the gate and the up of one.
  __device__ __forceinline__ Mxfp8Loop(const MathTask& tile, const Product& product,
                                       RingReader& ring)
      : block_(tile.block), product_(product), ring_(ring) {
    const int row = tile.warp * (tile.is_gated ? 8 : kWarpRows) + tile.lane / 4;
    row_offset_ = block_.weight_offset() + row * kBlockRowBytes;
    in_row_ = tile.lane / 4 * 16 + tile.lane % 4 * 2;
    to_second_row_ = (tile.is_gated ? kWarpgroupRows : 8) * kBlockRowBytes;
  }

  __device__ __forceinline__ void run(ptx::Sums& sums) {
#pragma unroll 1
    for (int left = product_.blocks; left > 0;) {
      ring_.wait_for_next();
      std::uint32_t offset = ring_.take(product_.slot_depth * product_.block_bytes);
      // Gathered tokens were not written by TMA, but wgmma reads as TMA does.
      if constexpr (kForm == Form::kExperts) ptx::fence_shared_for_tma();
      int blocks = smaller(left, product_.slot_depth);
      left -= blocks;
#pragma unroll 1
      do {
        read_weights(offset);
        if constexpr (kDType == DType::kBFloat16) {
          add_scaled_weights(sums, offset);
        } else {
          add_scaled_sums(sums, offset);
        }
        offset += product_.block_bytes;
      } while (--blocks > 0);
      ring_.release();
    }
  }

 private:
  static constexpr int kStepK = 16;
  static constexpr int kSteps = kQuantizedBlockK / kStepK;
  static constexpr int kScaleSteps = fp8::kMxValues / kStepK;

  __device__ __forceinline__ void read_weights(std::uint32_t offset) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scale_bytes_[row] = *reinterpret_cast<const std::uint32_t*>(
          block_.scales_of(offset + row_offset_ + row * to_second_row_));
    }
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) {
      const std::uint32_t swizzled = row_offset_ + (in_row_ ^ i / 4 * 16) + i / 2 % 2 * 8;
      bytes_[i / 4][i % 4] = *reinterpret_cast<const std::uint16_t*>(
          block_.shared.ring + (offset + i % 2 * to_second_row_) + swizzled);
    }
  }

  /// Its upper half is the same number in BF16.
  [[nodiscard]] __device__ __forceinline__ float scale_of(int row, int step) const {
    const std::uint32_t byte = scale_bytes_[row] >> step / kScaleSteps * 8 & 0xFF;
    // 2^-127 and NaN both have the mantissa's first bit set.
    return __uint_as_float(byte << 23 | (byte - 1 >= 254 ? 1U << 22 : 0));
  }

  __device__ __forceinline__ void expand(int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t pair = ptx::expand_to_halves<kFormat>(bytes_[step][i]);
      if constexpr (kDType == DType::kBFloat16) {
        constexpr std::uint32_t kUpperHalves = 0x7632;
        const float2 values = unpack<DType::kFloat16>(pair);
        const std::uint32_t scale = __float_as_uint(scale_of(i % 2, step));
        pair = ptx::multiply_bfloat_pairs(
            __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), kUpperHalves),
            __byte_perm(scale, scale, kUpperHalves));
      }
      held_[step][i] = pair;
    }
    ptx::pin_held(held_[step]);
  }

  /// A block's tokens are two swizzled boxes, one after the other.
  __device__ __forceinline__ void start(float* sums, std::uint32_t offset, int step, bool keep) {
    constexpr int kBoxSteps = kBlockK / kStepK;
    const std::uint32_t tokens = offset + step / kBoxSteps * (block_.weight_offset() / 2) +
                                 step % kBoxSteps * kStepK * kElementBytes;
    ptx::wgmma_held<kDType, kWidth>(
        sums, held_[step], ptx::operand_descriptor(product_.wide_place + tokens / 16), keep);
  }

  /// The second half is expanded while the first is multiplied.
  __device__ __forceinline__ void add_scaled_weights(ptx::Sums& sums, std::uint32_t offset) {
    ptx::pin<kWidth / 2>(sums);
#pragma unroll
    for (int first = 0; first < kSteps; first += kSteps / 2) {
#pragma unroll
      for (int step = first; step < first + kSteps / 2; ++step) expand(step);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = first; step < first + kSteps / 2; ++step) start(sums, offset, step, true);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
    ptx::pin<kWidth / 2>(sums);
  }

  __device__ __forceinline__ void add_scaled_sums(ptx::Sums& sums, std::uint32_t offset) {
    float unscaled[kWidth / 2];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) expand(step);
#pragma unroll
    for (int step = 0; step < kSteps; step += kScaleSteps) {
      ptx::wgmma_fence();
      start(unscaled, offset, step, false);
      start(unscaled, offset, step + 1, true);
      ptx::wgmma_commit();
      const float scales[] = {scale_of(0, step), scale_of(1, step)};
      ptx::wgmma_wait<0>();
      ptx::pin<kWidth / 2>(unscaled);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i] += scales[i / 2 % 2] * unscaled[i];
      ptx::pin<kWidth / 2>(sums);
    }
  }

  const Block& block_;
  const Product& product_;
  RingReader& ring_;
  std::uint32_t row_offset_;
  std::uint32_t in_row_;
  std::uint32_t to_second_row_;
  std::uint32_t scale_bytes_[2];
  std::uint16_t bytes_[kSteps][4];
  std::uint32_t held_[kSteps][4];
};

/// Adds the product to the sums, and releases its slots. It runs at the next power of two above the
/// task's tokens. The columns past those hold whatever follows them in the ring, and are not
/// stored.
template <Form kForm>
__device__ __forceinline__ void multiply_mxfp8(const MathTask& tile, const Product& product,
                                               RingReader& ring, ptx::Sums& sums) {
  const int doublings = 32 - __clz((tile.work.rows - 1) / 16);
  with_format(tile.block.scales[tile.work.stage].format, [&](auto format) {
    with_width<1, 0, 3>(doublings, [&](auto shift) {
      constexpr Fp8Format kFormat = decltype(format)::value;
      constexpr int kWidth = 16 << shift.value;
      if (tile.block.dtype == DType::kBFloat16) {
        Mxfp8Loop<kForm, DType::kBFloat16, kFormat, kWidth>(tile, product, ring).run(sums);
      } else {
        Mxfp8Loop<kForm, DType::kFloat16, kFormat, kWidth>(tile, product, ring).run(sums);
      }
    });
  });
}

}  // namespace tilepipe::kernels
