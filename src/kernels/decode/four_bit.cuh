// The main loops for 4-bit weights, which they read in their published order.
#pragma once

#include "kernels/decode/fp8_mma.cuh"
#include "kernels/decode/int4_mma.cuh"

namespace tilepipe::kernels::decode {

static_assert(kLaneColumns == kBoxColumns && 4 * kLaneColumns == decode_block_k(MainLoop::k4Bit));

/// Adds one step's product to `product`, for the rows and tokens whose swizzled first 16 bytes lie
/// at these addresses. As in the loop for FP8, the warp works alone, and in an order of its own
/// along K: a lane takes one box, and in it the slices `turn ^ lane`, so no two meet in a bank.
template <DType kDType, Codes kCodes, int kTokens>
TILEPIPE_DEVICE void multiply_four_bit_step(const std::uint32_t (&rows)[2], std::uint32_t tokens,
                                            int lane, const GroupWords& groups,
                                            float (&product)[kTokens / 8][4]) {
  const int quarter = lane % 4;
  std::uint32_t words[kLaneSlices][2][2];
#pragma unroll
  for (int i = 0; i < 2 * kLaneSlices; ++i)
    ptx::load_shared(rows[i % 2] ^ (32 * quarter + 8 * (i / 2 ^ quarter)), words[i / 2][i % 2]);
#pragma unroll
  for (int eight = 0; eight < 2 * kLaneSlices; ++eight) {
    const int turn = eight / 2;
    ptx::Fragment columns[kTokens / 8];
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      ptx::load_shared(
          (tokens ^ (eight ^ 2 * quarter) * 16) + (quarter * kTokens + 8 * group) * kBlockRowBytes,
          columns[group]);
    }
    ptx::Fragment weights[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t word = words[turn][i % 2][eight % 2];
      weights[i / 4][i % 4] = widen_pair<kDType, kCodes>(
          __byte_perm(word, word >> 4, 0x400 + 0x101 * (i / 2)), groups.of[i % 2][turn / 2], turn);
    }
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int group = i % (kTokens / 8);
      const int half = i / (kTokens / 8);
      ptx::multiply_add<kDType>(product[group], weights[half], columns[group], half);
    }
  }
}

/// One math warp's part of a task.
template <typename Block>
class FourBitProduct {
 public:
  TILEPIPE_DEVICE FourBitProduct(const Block& block, RingReader<Block>& ring, const Task& work,
                                 int warp)
      : block_(block),
        ring_(ring),
        work_(work),
        warp_(warp),
        weight_(block.groups(work, warp / 4)),
        fetcher_(weight_) {}

  /// Leaves the product in `acc`, which must be zeros.
  TILEPIPE_DEVICE void run(auto await_first_step, float* acc) {
    const DecodeStageSchedule& stage = block_.schedule().stages[work_.stage];
    if (kIsAlone && warp_ % 4 * kWarpRows >= stage.panel_rows) return ring_.pass_over(work_.k_end);
    const int row = work_.column_tile * stage.tile_columns + warp_ % 4 * kWarpRows +
                    block_.lane / 4 +
                    (stage.panels == Panels::kRows ? warp_ / 4 * stage.panel_rows : 0);
    const int expert = has_one_expert() ? block_.expert_in(work_, work_.weight) : 0;
    float factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      fetcher_.set_row(i, weight_, expert, min(row + 8 * i, stage.outputs - 1));
      factors[i] = has_one_expert() ? fetcher_.global_scale(i) : 1;
    }
    if (weight_.codes == Codes::kInteger) {
      if constexpr (kIsAlone) {
        if (weight_.group_shift >= kWideGroupShift) return run_wide_groups(await_first_step, acc);
      }
      run_steps<Codes::kInteger>(await_first_step, acc);
    } else {
      run_steps<Codes::kE2M1>(await_first_step, acc);
    }
#pragma unroll
    for (int i = 0; i < Block::kTokens / 2; ++i) acc[i] *= factors[i / 2 % 2];
  }

 private:
  static constexpr bool kIsAlone = Block::kTokens <= kMostFourBitWarpTokens;

  TILEPIPE_DEVICE bool has_one_expert() const {
    return block_.stacking(work_) != Stacking::kInputs;
  }

  template <Codes kCodes, int kSpacing = kSliceValues>
  TILEPIPE_DEVICE GroupFetcher::Loaded fetch(int step, int column, int flip) const {
    const StepPlace place = block_.place_of(work_, min(step, work_.k_end - 1));
    return fetcher_.fetch<kCodes, kSpacing>(
        place.column + column, flip, has_one_expert() ? -1 : block_.expert_in(work_, place.slot));
  }

  /// Each of a row's four lanes fetches the scales of another step.
  TILEPIPE_DEVICE void run_wide_groups(auto await_first_step, float* acc) {
    const auto fetch_from = [&](int step) {
      return fetch<Codes::kInteger, kLaneColumns>(step + block_.lane % 4, 0, 0);
    };
    GroupFetcher::Loaded next = fetch_from(0);
    const Int4Steps<Block::kDType, Block::kTokens> steps(block_.lane);
    float sums[Block::kTokens / 8][4] = {};
    await_first_step();
#pragma unroll 1
    for (int step = 0; step < work_.k_end;) {
      const GroupWords words = fetcher_.decode<Block::kDType, Codes::kInteger>(next);
      const int end = min(step + 4, work_.k_end);
      if (end < work_.k_end) next = fetch_from(end);
#pragma unroll 1
      do {
        const bool must_wait = !ring_.is_next_filled() && step + 1 < work_.k_end;
        steps.add(ring_.weights() + warp_ % 4 * kWarpRows * kBlockRowBytes, ring_.tokens(), words,
                  step, sums);
        ring_.leave(is_complete(sums));
        if (must_wait) ring_.wait();
      } while (++step < end);
    }
    steps.finish(sums, acc);
  }

  template <Codes kCodes>
  TILEPIPE_DEVICE void run_steps(auto await_first_step, float* acc) {
    constexpr DType kDType = Block::kDType;
    constexpr int kTokens = Block::kTokens;
    const int lane = block_.lane;
    const int own = lane / 4 * (kBlockRowBytes + 16);
    const auto fetch_for = [&](int step) {
      return fetch<kCodes>(step, lane % 4 * kLaneColumns, kIsAlone ? lane % 4 : 0);
    };
    GroupFetcher::Loaded next = fetch_for(0);
    await_first_step();
    float sums[kTokens / 8][4] = {};
    if constexpr (!kIsAlone) ptx::pin<kTokens / 2>(acc);
    int step = 0;
#pragma unroll 1
    do {
      const GroupWords groups = fetcher_.decode<kDType, kCodes>(next);
      next = fetch_for(++step);
      const std::uint32_t first = ring_.weights() + warp_ % 4 * kWarpRows * kBlockRowBytes + own;
      const std::uint32_t rows[] = {first, first + 8 * kBlockRowBytes};
      const bool must_wait = !ring_.is_next_filled() && step < work_.k_end;
      if constexpr (kIsAlone) {
        multiply_four_bit_step<kDType, kCodes, kTokens>(rows, ring_.tokens() + own, lane, groups,
                                                        sums);
        ring_.leave(is_complete(sums));
      } else {
#pragma unroll
        for (int group = 0; group < 8; ++group) {
          HeldGroup<kDType, kCodes>(rows, group, groups, group / 2, lane)
              .template start<kTokens, 3>(acc, ring_.token_place(group / 2));
        }
        ptx::wgmma_wait<0>();
        ring_.leave(/*is_read=*/true);
      }
      if (must_wait) ring_.wait();
    } while (step < work_.k_end);
    if constexpr (kIsAlone) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) acc[i] = sums[i / 4][i % 4];
    } else {
      ptx::pin<kTokens / 2>(acc);
    }
  }

  const Block& block_;
  RingReader<Block>& ring_;
  const Task& work_;
  int warp_;
  const GroupScales& weight_;
  GroupFetcher fetcher_;
};

}  // namespace tilepipe::kernels::decode
