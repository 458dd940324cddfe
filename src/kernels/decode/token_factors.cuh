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

/// Leaves each token's weight for the task's expert in shared memory, or its gate for the shared
/// one.
template <typename Block>
TILEPIPE_DEVICE void find_shares(const Block& block, const Task& work, int thread) {
  constexpr int kFewestLanes = kEpilogueThreads / Block::Shared::kPairs;
  const ExpertParameters& parameters = block.experts();
  const Choices& choices = parameters.choices;
  const int expert = block.expert_in(work, work.weight);
  // The same lanes add a token's weights at any count of tokens.
  constexpr int kLanes = 4;
  static_assert(kLanes <= kFewestLanes);
  const int own_pair = thread / kLanes;
  const int pair = (own_pair << block.schedule().cluster_shift) + block.rank;
  float shares[2] = {};
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const int token = 2 * pair + t;
    if (token >= block.schedule().tokens) continue;
    if (block.stacking(work) == Stacking::kNone) {
      const float logit =
          __ldcg(parameters.shared_gate.data + token * parameters.shared_gate.stride);
      shares[t] = thread % kLanes == 0 ? sigmoid(logit) : 0;
      continue;
    }
#pragma unroll 1
    for (int choice = thread % kLanes; choice < choices.ids.columns; choice += kLanes) {
      const float weight = choices.weight(token, choice, FixedElement<Block::kDType>::widen);
      // A choice that missed its input has NaN weights, but perhaps for experts that do not run.
      const int id = choices.expert(token, choice, parameters.experts);
      if (id >= 0) shares[t] += id == expert ? weight : 0 * weight;
    }
  }
  __syncwarp();
  const float2 total = add_across<kLanes>({shares[0], shares[1]}, kLanes);
  ptx::sync_warps<kEpilogueWarps>();  // Another warp may still be reading the last task's.
  if (own_pair < Block::Shared::kPairs) block.shared.shares[own_pair] = total;
  ptx::sync_warps<kEpilogueWarps>();
}

}  // namespace tilepipe::kernels::decode
