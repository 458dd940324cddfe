// The loop over K for FP8 tokens and weights.
//
// The tensor cores multiply one K block into sums of its own, which are then scaled and added to
// the tile's in FP32. Registers allow that for 128 of the width at a time. While one warpgroup
// adds, the other multiplies.
#pragma once

#include "kernels/chain/block_walk.cuh"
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
    BlockWalk<kForm> walk(product_, ring_);
#pragma unroll 1
    do {
      walk.wait();
#pragma unroll 1
      do {
        const std::uint32_t offset = walk.begin();
        const auto nothing = [](auto...) {};
        if constexpr (kLastPart > 0) add_part<0, kLastPart>(sums, offset, nothing, nothing);
        add_part<kLastPart, kWidth - kLastPart>(
            sums, offset, [&] { walk.look_ahead(); }, [&](bool is_read) { walk.release(is_read); });
      } while (walk.goes_on());
    } while (!walk.is_done());
  }

 private:
  static constexpr int kPartWidth = 128;
  static constexpr int kLastPart = kWidth > kPartWidth ? kPartWidth : 0;  ///< Where it starts.

  /// Token scale times weight scale, for each run of the part and each of a thread's two rows.
  struct Factors {
    float of[2][2];

    /// Always, since no product has these bits. But what depends on the answer cannot overtake the
    /// reads of the scales, which is cheaper than a fence before the slot's release.
    [[nodiscard]] __device__ __forceinline__ bool are_read() const {
      constexpr std::uint32_t kSignallingNan = 0x7F800001;
      return __float_as_uint(of[0][0]) != kSignallingNan &&
             __float_as_uint(of[0][1]) != kSignallingNan;
    }
  };

  template <int kFirst, int kPart, typename Meanwhile, typename Afterwards>
  __device__ __forceinline__ void add_part(ptx::Sums& sums, std::uint32_t offset,
                                           Meanwhile while_multiplying, Afterwards when_read) {
    float own[kPart / 2];
    // Registers of its own for a narrower second part would leave too few for the widest tile.
    float* unscaled = kFirst > 0 && kPart < kPartWidth ? sums + kWidth / 2 : own;
    start<kFirst, kPart>(unscaled, offset);
    const Factors factors = factors_of<kFirst>(offset);
    while_multiplying();
    ptx::wgmma_wait<0>();
    when_read(factors.are_read());
    add<kPart>(sums + kFirst / 2, unscaled, factors);
  }

  template <int kPart>
  __device__ __forceinline__ static void add(float* sums, float* unscaled, const Factors& factors) {
    ptx::pin<kPart / 2>(unscaled);
#pragma unroll
    for (int i = 0; i < kPart / 2; ++i) {
      sums[i] += factors.of[i / (kScaleRunRows / 2)][i / 2 % 2] * unscaled[i];
    }
    ptx::pin<kPart / 2>(sums);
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
    return {{{tokens[0] * weights.x, tokens[8] * weights.x},
             {tokens[0] * weights.y, tokens[8] * weights.y}}};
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
