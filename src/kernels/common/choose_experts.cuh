// One warp's choice of a token's experts. It serves the decode kernel and a kernel of its own.
#pragma once

#include "core/router.hpp"
#include "kernels/common/element.cuh"

namespace tilepipe::kernels {

TILEPIPE_DEVICE float sigmoid(float logit) {
  return __fdividef(1, __fadd_rn(1, expf(-logit)));
}

TILEPIPE_DEVICE float add_over_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// A key above the complement of an index, so that the lower index wins a tie.
using Rank = std::uint64_t;

TILEPIPE_DEVICE Rank rank_of(std::uint32_t key, int index) {
  return Rank{key} << 32 | ~static_cast<std::uint32_t>(index);
}
TILEPIPE_DEVICE int index_of(Rank rank) {
  return static_cast<int>(~static_cast<std::uint32_t>(rank));
}
TILEPIPE_DEVICE Rank highest_in_warp(Rank own) {
  const auto key = static_cast<std::uint32_t>(own >> 32);
  const std::uint32_t best = __reduce_max_sync(~0U, key);
  return Rank{best} << 32 |
         __reduce_max_sync(~0U, key == best ? static_cast<std::uint32_t>(own) : 0);
}

/// A token's scores. Each lane has every 32nd of up to 32 * kEach. No sum may fuse with a product,
/// since two copies of this code must choose alike.
template <int kEach>
class TokenScores {
 public:
  TILEPIPE_DEVICE TokenScores(const ExpertChoice& choice, int token, int lane, bool is_poisoned)
      : choice_(choice), lane_(lane) {
    const float* logits = choice.logits.data + token * choice.logits.stride;
    float biases[kEach];
    float peak = -INFINITY;
    each([&](int i, int id) {
      const int valid = min(id, choice.experts - 1);
      scores_[i] = __ldcg(logits + valid);
      const auto [data, size, stride] = choice.bias;
      biases[i] = data == nullptr ? 0
                  : choice.has_fp32_bias
                      ? __ldcg(static_cast<const float*>(data) + valid * stride)
                      : widen(choice.dtype,
                              __ldcg(static_cast<const std::uint16_t*>(data) + valid * stride));
    });
    float factor = is_poisoned ? poison() : 1;
    if (choice.scoring == Scoring::kSigmoid) {
      each([&](int i, int) { scores_[i] = sigmoid(scores_[i]); });
    } else {
      each([&](int i, int) { peak = fmaxf(peak, scores_[i]); });
      peak = score_of(__reduce_max_sync(~0U, rank_key(peak)));
      float total = 0;
      each([&](int i, int id) {
        scores_[i] = expf(scores_[i] - peak);
        if (id < choice.experts) total = __fadd_rn(total, scores_[i]);
      });
      factor = __fdividef(factor, add_over_warp(total));
    }
    each([&](int i, int id) {
      scores_[i] = __fmul_rn(scores_[i], factor);
      keys_[i] = id < choice.experts ? rank_key(scores_[i] + biases[i]) : 0;
    });
  }

  TILEPIPE_DEVICE void keep_top_groups() {
    const int size = choice_.group_size.value;
    Rank own = 0;
#pragma unroll 1
    for (int group = 0; group < choice_.groups; ++group) {
      const Rank first = highest(group * size, size, ~Rank{0});
      float sum = score_of(first >> 32);
      if (choice_.adds_runner_up()) sum += score_of(highest(group * size, size, first) >> 32);
      if (lane_ == group) own = rank_of(rank_key(sum), group);
    }
    std::uint32_t kept = 0;
#pragma unroll 1
    for (int turn = 0; turn < choice_.top_groups; ++turn)
      kept |= 1U << index_of(highest_in_warp((kept >> lane_ & 1) != 0 ? 0 : own));
    each([&](int i, int id) {
      if ((kept >> (id / choice_.group_size % 32) & 1) == 0) keys_[i] = 0;
    });
  }

  /// Each of the first top_k lanes gets one of the chosen.
  TILEPIPE_DEVICE int choose() {
    if (choice_.top_groups < choice_.groups) keep_top_groups();
    int own_id = 0;
    Rank last = ~Rank{0};
#pragma unroll 1
    for (int place = 0; place < choice_.top_k; ++place) {
      last = highest(0, choice_.experts, last);
      if (lane_ == place) own_id = index_of(last);
    }
    return own_id;
  }

  TILEPIPE_DEVICE void store_choice(int token) {
    const int own_id = choose();
    float score = 0;
    each([&](int i, int) {
      const float other = __shfl_sync(~0U, scores_[i], own_id % 32);
      if (own_id / 32 == i && lane_ < choice_.top_k) score = other;
    });
    const float total = add_over_warp(score);
    if (lane_ < choice_.top_k) {
      const std::int64_t slot = std::int64_t{token} * choice_.top_k + lane_;
      __stcg(choice_.ids + slot, own_id);
      __stcg(choice_.weights + slot, __fdividef(score, choice_.divisor(total)) * choice_.scale);
    }
    __syncwarp();
  }

 private:
  TILEPIPE_DEVICE void each(auto action) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) action(i, 32 * i + lane_);
  }

  /// Among the `count` experts from `first` on, and under `bound`.
  TILEPIPE_DEVICE Rank highest(int first, unsigned count, Rank bound) const {
    Rank best = 0;
    each([&](int i, int id) {
      const Rank own = rank_of(keys_[i], id);
      if (static_cast<unsigned>(id - first) < count && own < bound && own > best) best = own;
    });
    return highest_in_warp(best);
  }

  const ExpertChoice& choice_;
  int lane_;
  float scores_[kEach];
  std::uint32_t keys_[kEach];  ///< Zero for one that cannot be chosen.
};

/// For routers of up to kMostExperts. With `is_poisoned` the weights are NaN.
template <int kMostExperts>
TILEPIPE_DEVICE void choose_experts(const ExpertChoice& choice, int token, int lane,
                                    bool is_poisoned) {
  if constexpr (kMostExperts > 128) {
    if (choice.experts <= kMostExperts / 2)
      return choose_experts<kMostExperts / 2>(choice, token, lane, is_poisoned);
  }
  TokenScores<kMostExperts / 32>(choice, token, lane, is_poisoned).store_choice(token);
}

}  // namespace tilepipe::kernels
