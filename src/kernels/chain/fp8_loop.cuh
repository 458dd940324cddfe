// The loop over K for FP8 tokens and weights.
//
// The tensor cores multiply one K block into sums of its own, which are then scaled and added to
// the tile's in FP32. Registers allow that for 128 of the width at a time. While one warpgroup
// adds, the other multiplies.
#pragma once

#include "kernels/chain/math_task.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/ptx/wgmma_fp8.cuh"

namespace tilepipe::kernels {

/// The weight rows of a tile that are sure to share a scale.
inline constexpr int kScaleRunRows = 64;

template <Form kForm, Fp8Format kFormat, int kWidth>
class Fp8Loop {
 public:
  __device__ __forceinline__ Fp8Loop(const MathTask& tile, const Product& product, RingReader& ring)
      : block_(tile.block),
        product_(product),
        ring_(ring),
        own_row_(tile.warp * kWarpRows + tile.lane / 4) {}

  __device__ __forceinline__ void run(ptx::Sums& sums) {
    ring_.wait_for_next();
    int left = product_.blocks;
#pragma unroll 1
    for (;;) {
      std::uint32_t offset = ring_.take(product_.slot_depth * product_.block_bytes);
      // Gathered tokens were not written by TMA, but wgmma reads as TMA does.
      if constexpr (kForm == Form::kExperts) ptx::fence_shared_for_tma();
      int blocks = smaller(left, product_.slot_depth);
      left -= blocks;
      bool is_next_filled;
#pragma unroll 1
      do {
        is_next_filled = add_block(sums, offset, --blocks == 0);
        offset += product_.block_bytes;
      } while (blocks > 0);
      if (left == 0) return;
      if (!is_next_filled) ring_.wait_for_next();
    }
  }

 private:
  static constexpr int kPartWidth = 128;

  /// Token scale times weight scale, for each run of the part and each of a thread's two rows.
  struct Factors {
    float of[2][2];
  };

  /// Returns whether the next slot is filled.
  __device__ __forceinline__ bool add_block(ptx::Sums& sums, std::uint32_t offset, bool ends_slot) {
    if constexpr (kWidth <= kPartWidth) {
      return add_part<0, kWidth>(sums, offset, ends_slot);
    } else {
      add_part<0, kPartWidth>(sums, offset, ends_slot);
      return add_part<kPartWidth, kWidth - kPartWidth>(sums, offset, ends_slot);
    }
  }

  /// Whatever can be done while the tensor cores run is.
  template <int kFirst, int kPart>
  __device__ __forceinline__ bool add_part(ptx::Sums& sums, std::uint32_t offset, bool ends_slot) {
    constexpr bool kEndsBlock = kFirst + kPart == kWidth;
    float own[kPart / 2];
    // Registers of its own for a narrower second part would leave too few for the widest tile.
    float* unscaled = kFirst > 0 && kPart < kPartWidth ? sums + kWidth / 2 : own;
    start<kFirst, kPart>(unscaled, offset);
    const Factors factors = factors_of<kFirst>(offset);
    const bool is_next_filled = kEndsBlock && ring_.is_next_filled();
    ptx::wgmma_wait<0>();
    ptx::pin<kPart / 2>(unscaled);
    if constexpr (kEndsBlock) ring_.release(/*age=*/0, ends_slot);
#pragma unroll
    for (int i = 0; i < kPart / 2; ++i) {
      sums[kFirst / 2 + i] += factors.of[i / (kScaleRunRows / 2)][i / 2 % 2] * unscaled[i];
    }
    ptx::pin<kPart / 2>(sums + kFirst / 2);
    return is_next_filled;
  }

  template <int kFirst, int kPart>
  __device__ __forceinline__ void start(float* unscaled, std::uint32_t offset) const {
    constexpr int kStepBytes = 32;
    const std::uint32_t tokens = product_.rows_place + offset / 16;
    const std::uint32_t weights = product_.wide_place + (offset + kFirst * kBlockRowBytes) / 16;
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockRowBytes / kStepBytes; ++step) {
      ptx::wgmma_fp8<kFormat, kPart>(
          unscaled, ptx::operand_descriptor(tokens + step * kStepBytes / 16),
          ptx::operand_descriptor(weights + step * kStepBytes / 16), step > 0 ? 1 : 0);
    }
    ptx::wgmma_commit();
  }

  template <int kFirst>
  [[nodiscard]] __device__ __forceinline__ Factors factors_of(std::uint32_t offset) const {
    const float* tokens = reinterpret_cast<const float*>(block_.scales_of(offset)) + own_row_;
    const float2 weights = reinterpret_cast<const float2*>(
        block_.scales_of(offset + block_.weight_offset()))[kFirst / kPartWidth];
    Factors factors{{{tokens[0] * weights.x, tokens[8] * weights.x},
                     {tokens[0] * weights.y, tokens[8] * weights.y}}};
    // The reads must be over before the slot is released.
    asm volatile(""
                 : "+f"(factors.of[0][0]), "+f"(factors.of[0][1]), "+f"(factors.of[1][0]),
                   "+f"(factors.of[1][1])::"memory");
    return factors;
  }

  const Block& block_;
  const Product& product_;
  RingReader& ring_;
  int own_row_;
};

/// Adds the product to the sums, and releases its slots.
template <Form kForm>
__device__ __forceinline__ void multiply_fp8(const MathTask& tile, const Product& product,
                                             RingReader& ring, ptx::Sums& sums) {
  with_format(tile.block.scales[tile.work.stage].format, [&](auto format) {
    const auto run = [&](auto width) {
      Fp8Loop<kForm, decltype(format)::value, width.value>(tile, product, ring).run(sums);
    };
    if constexpr (kForm == Form::kChain) {
      if (tile.stage.product_width < kScaleRunRows) {
        return run(Constant<kScaleRunRows / 2>{});
      }
    }
    with_width<kScaleRunRows>(tile.stage.product_width, run);
  });
}

}  // namespace tilepipe::kernels
