// The main loop for 4-bit weights, which it reads in their published order. As in the loop for FP8
// with few tokens, each warp works alone, with mma.sync, and in an order of its own along K.
#pragma once

#include "kernels/decode/four_bit_groups.cuh"
#include "kernels/decode/fp8_mma.cuh"

namespace tilepipe::kernels::decode {

/// Adds one step's product to `product`, for the rows and tokens whose swizzled first 16 bytes lie
/// at these addresses. A lane's columns are those of one box of the tokens.
template <DType kDType, int kTokens, ScaleType kScaleType>
TILEPIPE_DEVICE void multiply_four_bit_step(std::uint32_t rows, std::uint32_t tokens, int lane,
                                            const StepGroups<kScaleType>& groups, WideType type,
                                            float (&product)[kTokens / 8][4]) {
  static_assert(kLaneColumns == kBoxColumns);
  const int quarter = lane % 4;
#pragma unroll
  for (int turn = 0; turn < kLanePieces; ++turn) {
    const int piece = piece_in_turn(turn, lane);
    const int group = turn / StepGroups<kScaleType>::kTurns;
    const GroupDecoder<kDType, kScaleType> decoders[2] = {
        {groups.scales[0][group], groups.zero_points[0][group], groups.factors[0], type},
        {groups.scales[1][group], groups.zero_points[1][group], groups.factors[1], type}};
    std::uint32_t words[2][2];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      ptx::load_shared((rows ^ (32 * quarter + 8 * piece)) + row * 8 * kBlockRowBytes, words[row]);
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      ptx::Fragment weights[2];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        weights[i / 4][i % 4] = decoders[i % 2].pair(words[i % 2][eight], i / 2);
      const std::uint32_t values =
          (tokens ^ ((2 * piece + eight) * 16)) + quarter * kTokens * kBlockRowBytes;
#pragma unroll
      for (int first = 0; first < kTokens; first += 8) {
        ptx::Fragment columns;
        ptx::load_shared(values + first * kBlockRowBytes, columns);
        ptx::multiply_add<kDType>(product[first / 8], weights[0], columns, 0);
        ptx::multiply_add<kDType>(product[first / 8], weights[1], columns, 1);
      }
    }
  }
}

/// Leaves the task's product in `acc`. `warp` is among the math warps.
template <typename Block>
TILEPIPE_DEVICE void multiply_four_bits(const Block& block, RingReader<Block>& ring,
                                        const Task& work, int warp, auto await_first_step,
                                        float* acc) {
  const int steps = work.k_end;
  if (warp % 4 * kWarpRows >= block.schedule().stages[work.stage].panel_rows)
    return ring.pass_over(steps);
  const GroupFetcher fetcher(block, work, warp);
  fetcher.prefetch();
  const int own = block.lane / 4 * (kBlockRowBytes + 16);
  float sums[Block::kTokens / 8][4] = {};
  const auto run = [&]<ScaleType kScaleType>() {
    StepGroups<kScaleType> next = fetcher.template fetch<kScaleType>(0);
    await_first_step();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const bool must_wait = !ring.is_next_filled() && step + 1 < steps;
      const StepGroups<kScaleType> groups = next;
      next = fetcher.template fetch<kScaleType>(min(step + 1, steps - 1));
      multiply_four_bit_step<Block::kDType, Block::kTokens>(
          ring.weights() + warp % 4 * kWarpRows * kBlockRowBytes + own, ring.tokens() + own,
          block.lane, groups, fetcher.weight().wide_type, sums);
      ring.leave(is_complete(sums));
      if (must_wait) ring.wait();
    }
    const bool has_factors = kScaleType == ScaleType::kE4M3;
    const float factors[] = {has_factors ? fetcher.last_factor(0) : 1,
                             has_factors ? fetcher.last_factor(1) : 1};
#pragma unroll
    for (int i = 0; i < Block::kTokens / 2; ++i) acc[i] = factors[i / 2 % 2] * sums[i / 4][i % 4];
  };
  switch (fetcher.weight().scale_type) {
    case ScaleType::kE8M0: return run.template operator()<ScaleType::kE8M0>();
    case ScaleType::kE4M3: return run.template operator()<ScaleType::kE4M3>();
    default: return run.template operator()<ScaleType::kWide>();
  }
}

}  // namespace tilepipe::kernels::decode
