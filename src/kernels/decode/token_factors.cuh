// What the epilogue warps work out for each token ahead of a tile.
#pragma once

#include "kernels/common/choose_experts.cuh"
#include "kernels/decode/block.cuh"

namespace tilepipe::kernels::decode {

/// Adds over each `lanes` neighbours, a power of two.
template <int kFewestLanes>
TILEPIPE_DEVICE float2 add_across(float2 sum, int lanes) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    const float2 other{__shfl_xor_sync(~0U, sum.x, distance),
                       __shfl_xor_sync(~0U, sum.y, distance)};
    if (distance < kFewestLanes || distance < lanes) sum = {sum.x + other.x, sum.y + other.y};
  }
  return sum;
}

/// Leaves 1 / rms of the stage's input in shared memory, from the squares of the input's tiles.
template <typename Block>
TILEPIPE_DEVICE void find_inverse_rms(const Block& block, int stage, int thread) {
  constexpr int kBatch = 8;
  constexpr int kFewestLanes = kEpilogueThreads / Block::Shared::kPairs;
  const DecodeSchedule& schedule = block.schedule();
  const StageOperands& operands = block.parameters.stages[stage];
  const int lanes = min(kFewestLanes << schedule.cluster_shift, 32);
  const int own_pair = thread >> (__ffs(lanes) - 1);
  const int pair = (own_pair << schedule.cluster_shift) + block.rank;
  const int tiles = 2 * pair < schedule.tokens ? operands.input_tiles : 0;
  const auto* squares = reinterpret_cast<const float2*>(operands.input_squares) + pair * tiles;
  float2 sum{};
#pragma unroll 1
  for (int first = thread & (lanes - 1); first < tiles; first += kBatch * lanes) {
    float2 parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      parts[i] = first + i * lanes < tiles ? __ldcg(squares + first + i * lanes) : float2{};
#pragma unroll
    for (const float2& part : parts) sum = {sum.x + part.x, sum.y + part.y};
  }
  __syncwarp();
  sum = add_across<kFewestLanes>(sum, lanes);
  const auto of = [&](float total) {
    return rsqrtf(__fdividef(total, static_cast<float>(schedule.stages[stage].inputs)) +
                  operands.input_eps);
  };
  ptx::sync_warps<kEpilogueWarps>();  // Another warp may still be reading the last stage's.
  block.shared.inverse_rms[own_pair] = {of(sum.x), of(sum.y)};
  ptx::sync_warps<kEpilogueWarps>();
}

TILEPIPE_DEVICE bool has_shares(const auto& block, const Task& work) {
  return block.stacking(work) == Stacking::kOutputs ||
         (block.kHasExperts && block.parameters.stages[work.stage].has_shared_gate);
}

/// Finds each token's weight for a task's expert, or its gate for the shared one. Some lanes share
/// a pair of tokens. Each keeps one choice of both: loading those for every task would take longer
/// than the task's weights do.
template <typename Block>
class TokenShares {
 public:
  /// Leaves them in shared memory.
  TILEPIPE_DEVICE void find(const Block& block, const Task& work, int thread) {
    constexpr int kFewestLanes = kEpilogueThreads / Block::Shared::kPairs;
    const ExpertParameters& parameters = block.experts();
    const DecodeSchedule& schedule = block.schedule();
    const int lanes = min(kFewestLanes << schedule.cluster_shift, 32);
    const int own_pair = thread >> (__ffs(lanes) - 1);
    const int token = 2 * ((own_pair << schedule.cluster_shift) + block.rank);
    const int first = thread & (lanes - 1);
    float shares[2] = {};
    if (block.stacking(work) == Stacking::kNone) {
      const Logits& gates = parameters.shared_gate;
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        if (first == 0 && token + t < schedule.tokens)
          shares[t] = sigmoid(__ldcg(gates.data + (token + t) * gates.stride));
      }
    } else {
      if (!has_loaded_) load(block, token, first, kept_);
      has_loaded_ = true;
      const int expert = block.expert_in(work, work.weight);
      add(kept_, expert, shares);
#pragma unroll 1
      for (int choice = first + lanes; choice < parameters.choices.ids.columns; choice += lanes) {
        Choice more[2];
        load(block, token, choice, more);
        add(more, expert, shares);
      }
    }
    __syncwarp();
    const float2 total = add_across<kFewestLanes>({shares[0], shares[1]}, lanes);
    ptx::sync_warps<kEpilogueWarps>();  // Another warp may still be reading the last task's.
    block.shared.shares[own_pair] = total;
    ptx::sync_warps<kEpilogueWarps>();
  }

 private:
  struct Choice {
    int id;
    float weight;
  };

  static TILEPIPE_DEVICE void load(const Block& block, int token, int choice, Choice (&pair)[2]) {
    const ExpertParameters& parameters = block.experts();
    const Choices& choices = parameters.choices;
    const int last_token = block.schedule().tokens - 1;
    const int own = min(choice, static_cast<int>(choices.ids.columns) - 1);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const int row = min(token + t, last_token);
      pair[t].weight = choices.weight(row, own, FixedElement<Block::kDType>::widen);
      const int id = choices.expert(row, own, parameters.experts);
      pair[t].id = row == token + t && own == choice ? id : -1;
    }
  }

  static TILEPIPE_DEVICE void add(const Choice (&pair)[2], int expert, float (&shares)[2]) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      // A choice that missed its input has NaN weights, but perhaps for experts that do not run.
      if (pair[t].id >= 0) shares[t] += pair[t].id == expert ? pair[t].weight : 0 * pair[t].weight;
    }
  }

  Choice kept_[2] = {};
  bool has_loaded_ = false;
};

}  // namespace tilepipe::kernels::decode
