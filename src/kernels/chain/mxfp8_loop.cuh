// The loop over K for MXFP8 weights and 16-bit tokens. Hopper has no instruction for them, so each
// thread expands its weights in registers, where wgmma can take its 64-row operand from.
//
// BF16 has the range of the scales, so they go into the weights. FP16 has not: there each 32 of K
// are multiplied unscaled into sums of their own, which are then scaled in FP32.
#pragma once

#include "core/scales.hpp"
#include "kernels/chain/block_walk.cuh"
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

  /// The next block's weights are read while the tensor cores run, if they have come.
  __device__ __forceinline__ void run(ptx::Sums& sums) {
    BlockWalk<kForm> walk(product_, ring_);
#pragma unroll 1
    do {
      walk.wait();
      read_weights(walk.offset());
#pragma unroll 1
      do {
        const std::uint32_t offset = walk.begin();
        const auto read_next = [&] {
          walk.look_ahead();
          read_weights(walk.filled_offset());
        };
        if constexpr (kDType == DType::kBFloat16) {
          add_scaled_weights(sums, offset, read_next);
        } else {
          add_scaled_sums(sums, offset, read_next);
        }
        walk.release();
      } while (walk.goes_on());
    } while (!walk.is_done());
  }

 private:
  static constexpr int kStepK = 16;
  static constexpr int kSteps = kQuantizedBlockK / kStepK;
  static constexpr int kScaleSteps = fp8::kMxValues / kStepK;

  __device__ __forceinline__ void read_weights(std::uint32_t offset) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t start = offset + row_offset_ + row * to_second_row_;
      scale_bytes_[row] = *reinterpret_cast<const std::uint32_t*>(block_.scales_of(start));
      const std::uint32_t first = ptx::shared_address(block_.shared.ring) + start + in_row_;
#pragma unroll
      for (int i = 0; i < kSteps * 2; ++i) {
        bytes_[i / 2][i % 2 * 2 + row] = ptx::load_shared((first ^ i / 2 * 16) + i % 2 * 8);
      }
    }
  }

  /// Scales 2 * half and the next of a row, as BF16.
  [[nodiscard]] __device__ __forceinline__ __nv_bfloat162 scale_pair(int row, int half) const {
    constexpr std::uint32_t kLeastPair = 0x00400040;  // 2^-127, which a shift would make zero.
    const std::uint32_t spread = __byte_perm(scale_bytes_[row], 0, half == 0 ? 0x4140 : 0x4342);
    const std::uint32_t bits = __vmaxu2(spread << 7, kLeastPair);
    const auto pair = reinterpret_cast<const __nv_bfloat162&>(bits);
    return __hfma2(pair, __float2bfloat162_rn(0), pair);  // Byte 255 is NaN, not infinity.
  }

  __device__ __forceinline__ void decode_scales() {
#pragma unroll
    for (int i = 0; i < 4; ++i) scales_[i % 2][i / 2] = scale_pair(i % 2, i / 2);
  }

  [[nodiscard]] __device__ __forceinline__ __nv_bfloat16 scale_of(int row, int step) const {
    const int number = step / kScaleSteps;
    return number % 2 == 0 ? scales_[row][number / 2].x : scales_[row][number / 2].y;
  }

  __device__ __forceinline__ void expand(int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t pair = ptx::expand_to_halves<kFormat>(bytes_[step][i]);
      if constexpr (kDType == DType::kBFloat16) {
        constexpr std::uint32_t kUpperHalves = 0x7632;
        const float2 values = unpack<DType::kFloat16>(pair);
        pair = __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), kUpperHalves);
        const __nv_bfloat162 scaled = __hmul2_rn(reinterpret_cast<const __nv_bfloat162&>(pair),
                                                 __bfloat162bfloat162(scale_of(i % 2, step)));
        pair = reinterpret_cast<const std::uint32_t&>(scaled);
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
  template <typename Meanwhile>
  __device__ __forceinline__ void add_scaled_weights(ptx::Sums& sums, std::uint32_t offset,
                                                     Meanwhile while_multiplying) {
    decode_scales();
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
    while_multiplying();
    ptx::wgmma_wait<0>();
    ptx::pin<kWidth / 2>(sums);
  }

  template <typename Meanwhile>
  __device__ __forceinline__ void add_scaled_sums(ptx::Sums& sums, std::uint32_t offset,
                                                  Meanwhile while_multiplying) {
    decode_scales();
    float unscaled[kWidth / 2];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) expand(step);
#pragma unroll
    for (int step = 0; step < kSteps; step += kScaleSteps) {
      ptx::wgmma_fence();
      start(unscaled, offset, step, false);
      start(unscaled, offset, step + 1, true);
      ptx::wgmma_commit();
      if (step == 0) while_multiplying();
      const float scales[] = {__bfloat162float(scale_of(0, step)),
                              __bfloat162float(scale_of(1, step))};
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
  __nv_bfloat162 scales_[2][2];
  std::uint32_t bytes_[kSteps][4];  ///< Two in each.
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
