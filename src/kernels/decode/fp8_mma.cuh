// The main loop for FP8 weights with few tokens. The widening is its limit. With mma.sync a warp
// waits for no other, and loads both operands 16 bytes at a time, in any order along K.
#pragma once

#include <cfloat>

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

/// A bit for each token that chose the expert of that step.
TILEPIPE_DEVICE std::uint32_t choosers_of(const auto& block, const Task& work, int step) {
  const ExpertParameters& parameters = block.experts();
  const int expert = block.expert_in(work, block.place_of(work, step).slot);
  const int token = min(block.lane, block.schedule().tokens - 1);
  bool has_chosen = false;
#pragma unroll 1
  for (int choice = 0; choice < parameters.choices.ids.columns; ++choice)
    has_chosen |= parameters.choices.expert(token, choice, parameters.experts) == expert;
  return __ballot_sync(~0U, has_chosen);
}

/// Adds the task's product to `acc`, for FP32 scales. Its first step must be there.
template <Fp8Format kFormat, typename Block>
TILEPIPE_DEVICE void multiply_by_warp(const Block& block, RingReader<Block>& ring, const Task& work,
                                      ScaleFetcher<Block>& scales, int warp, float* acc) {
  static_assert(Block::kTokens <= 32);
  const int lane = block.lane;
  const int own = lane / 4 * (kBlockRowBytes + 16);
  const int steps = work.k_end;
  // Those of its two rows that exist, if this lane has the first token and experts add up.
  const int rows = block.stacking(work) == Stacking::kInputs && lane % 4 == 0
                       ? block.schedule().stages[work.stage].panel_rows - warp % 4 * kWarpRows
                       : 0;
  const bool checks[] = {lane / 4 < rows, lane / 4 + 8 < rows};
  scales.for_each_step(steps, [&](int step) {
    const bool must_wait = !ring.is_next_filled() && step + 1 < steps;
    const uint2 words = scales.words(step);
    float product[Block::kTokens / 8][4] = {};
    multiply_step<Block::kDType, kFormat, Block::kTokens>(
        ring.weights() + warp % 4 * kWarpRows * kBlockRowBytes + own, ring.tokens() + own, lane,
        product);
    ring.leave(is_complete(product));
    const float factors[] = {__uint_as_float(words.x), __uint_as_float(words.y)};
    const auto add_for = [&](std::uint32_t tokens) {
#pragma unroll
      for (int i = 0; i < Block::kTokens / 2; ++i) {
        if ((tokens >> (i / 4 * 8 + i % 2) & 1) != 0)
          acc[i] += factors[i / 2 % 2] * product[i / 4][i % 4];
      }
    };
    // Other tokens have zeros for this expert, but a weight or scale that is not finite would still
    // reach them. Any token shows one.
    const auto is_bad = [&](int row) {
      return checks[row] & !(fabsf(factors[row] * product[0][2 * row]) <= FLT_MAX);
    };
    // With [[unlikely]] here, nvcc 13.0 would discard the wait below along with the branch.
    if constexpr (!Block::kHasExperts) {
      add_for(~0U);
    } else if (__builtin_expect(__any_sync(~0U, is_bad(0) | is_bad(1)), 0)) {
      add_for(choosers_of(block, work, step) >> lane % 4 * 2);
    } else {
      add_for(~0U);
    }
    if (must_wait) ring.wait();
  });
}

}  // namespace tilepipe::kernels::decode
