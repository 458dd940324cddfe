// The main loop for FP8 weights with few tokens. The widening is its limit. With mma.sync a warp
// waits for no other, and loads both operands 16 bytes at a time, in any order along K.
#pragma once

#include "kernels/decode/fp8.cuh"
#include "kernels/ptx/mma.cuh"

namespace tilepipe::kernels::decode {

/// Adds one step's product to `product`, for the rows and tokens whose swizzled first 16 bytes lie
/// at these addresses. Each of a row's four lanes takes 32 columns, in halves of 16.
template <DType kDType, Fp8Format kFormat, int kTokens>
TILEPIPE_DEVICE void multiply_step(std::uint32_t rows, std::uint32_t tokens, int lane,
                                   float (&product)[kTokens / 8][4]) {
  const int quarter = lane % 4;
#pragma unroll
  for (int turn = 0; turn < 2; ++turn) {
    // In this order no two lanes meet in a bank, for either operand.
    const int half = turn ^ (quarter / 2);
    ptx::Fragment bytes[2];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      ptx::load_shared((rows ^ ((2 * quarter + half) * 16)) + row * 8 * kBlockRowBytes, bytes[row]);
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      ptx::Fragment weights[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t word = bytes[i % 2][2 * eight + i / 4];
        weights[i / 4][i % 4] = widen_fp8<kDType, kFormat>(word, /*upper=*/i % 4 >= 2);
      }
      const std::uint32_t values = (tokens ^ ((quarter % 2 * 4 + 2 * half + eight) * 16)) +
                                   quarter / 2 * kTokens * kBlockRowBytes;
#pragma unroll
      for (int group = 0; group < kTokens / 8; ++group) {
        ptx::Fragment columns;
        ptx::load_shared(values + group * 8 * kBlockRowBytes, columns);
        ptx::multiply_add<kDType>(product[group], weights[0], columns, 0);
        ptx::multiply_add<kDType>(product[group], weights[1], columns, 1);
      }
    }
  }
}

/// Always true, as no sum has these bits. But a release that depends on the test cannot overtake
/// the loads behind the product.
template <int kGroups>
TILEPIPE_DEVICE bool is_complete(const float (&product)[kGroups][4]) {
  constexpr std::uint32_t kSignallingNan = 0x7F800001;
  bool is_read = true;
#pragma unroll
  for (const auto& group : product) is_read &= __float_as_uint(group[0]) != kSignallingNan;
  return is_read;
}

/// Adds the task's product to `acc`, for FP32 scales. Its first step must be there.
template <Fp8Format kFormat, typename Block>
TILEPIPE_DEVICE void multiply_by_warp(RingReader<Block>& ring, ScaleFetcher<Block>& scales,
                                      int steps, int warp, int lane, float* acc) {
  const int own = lane / 4 * (kBlockRowBytes + 16);
  scales.for_each_step(steps, [&](int step) {
    const bool must_wait = !ring.is_next_filled() && step + 1 < steps;
    const uint2 words = scales.words(step);
    float product[Block::kTokens / 8][4] = {};
    multiply_step<Block::kDType, kFormat, Block::kTokens>(
        ring.weights() + warp % 4 * kWarpRows * kBlockRowBytes + own, ring.tokens() + own, lane,
        product);
    ring.leave(is_complete(product));
#pragma unroll
    for (int i = 0; i < Block::kTokens / 2; ++i)
      acc[i] += __uint_as_float(i / 2 % 2 == 0 ? words.x : words.y) * product[i / 4][i % 4];
    if (must_wait) ring.wait();
  });
}

}  // namespace tilepipe::kernels::decode
