// The main loop for FP8 weights with many tokens or with MX scales.
#pragma once

#include "kernels/decode/fp8.cuh"

namespace tilepipe::kernels::decode {

/// Adds the task's product to `acc`. Its first step must be there.
template <Fp8Format kFormat, ScaleType kScaleType, typename Block>
TILEPIPE_DEVICE void multiply_by_warpgroup(RingReader<Block>& ring, ScaleFetcher<Block>& scales,
                                           int steps, int warp, int lane, float* acc) {
  constexpr int kValues = Block::kTokens / 2;
  constexpr int kSlices = kQuantizedBlockK / kSliceValues;
  constexpr bool kIsMx = kScaleType == ScaleType::kE8M0;
  constexpr int kScaleSlices = kIsMx ? fp8::kMxValues / kSliceValues : kSlices;
  // The tensor cores work on one batch while the next is widened.
  constexpr int kBatchSlices = smaller(kScaleSlices, kBoxSlices);
  // In the swizzled panel, slice s of this thread's rows lies at own ^ (16 * s).
  const int own = (warp % 4 * kWarpRows + lane / 4) * kBlockRowBytes + lane / 4 * 16 + lane % 4 * 2;

  float product[kValues] = {};
  float product_scales[2] = {};
  const auto add_product = [&] {
    ptx::wgmma_wait<0>();
    ptx::pin<kValues>(product);
#pragma unroll
    for (int i = 0; i < kValues; ++i) acc[i] += product_scales[i / 2 % 2] * product[i];
    ptx::pin<kValues>(acc);
  };
  const auto take_scales = [&](int step, int slice) {
    const auto scale_of = [&](std::uint32_t word) {
      if constexpr (!kIsMx) return __uint_as_float(word);
      return fp8::decode_e8m0(static_cast<std::uint8_t>(word >> (8 * slice / kScaleSlices)));
    };
    const uint2 words = scales.words(step);
    product_scales[0] = scale_of(words.x);
    product_scales[1] = scale_of(words.y);
  };

  std::uint32_t held[2][kBatchSlices][4];
  const auto run_step = [&](int step) {
    // With one scale for all of K, the tensor cores are never drained.
    const bool rescales = kIsMx || scales.vary_along_k() || step == 0;
    const std::uint32_t weights = ring.weights() + own;
#pragma unroll
    for (int first = 0; first < kSlices; first += kBatchSlices) {
      auto& batch = held[first / kBatchSlices % 2];
#pragma unroll
      for (int i = 0; i < 4 * kBatchSlices; ++i) {
        batch[i / 4][i % 4] = widen_fp8<Block::kDType, kFormat>(ptx::load_shared(
            (weights ^ (16 * (first + i / 4))) + i % 2 * 8 * kBlockRowBytes + i / 2 % 2 * 8));
      }
#pragma unroll
      for (auto& slice : batch) ptx::pin_held(slice);
      if (first % kScaleSlices == 0 && rescales) {
        add_product();
        ring.release();
        take_scales(step, first);
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int slice = first; slice < first + kBatchSlices; ++slice) {
        ptx::wgmma_held<Block::kDType, Block::kTokens>(product, batch[slice - first],
                                                       ring.token_slice(slice),
                                                       slice % kScaleSlices != 0 || !rescales);
      }
      ptx::wgmma_commit();
      if (!kIsMx && first == 0) {
        ptx::wgmma_wait<1>();
        ring.release();
      }
    }
    // Registers in flight from one step to the next stay taken in all loops, and the 4-bit one
    // needs them.
    if constexpr (Block::kHasFourBits) ptx::wgmma_wait<0>();
    ring.advance(step + 1 < steps);
  };

  scales.for_each_step(steps, run_step);
  add_product();
}

}  // namespace tilepipe::kernels::decode
