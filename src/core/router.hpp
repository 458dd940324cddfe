// The steps from a token to its choice of experts.
#pragma once

#include <bit>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "core/chain.hpp"

namespace tilepipe {

/// One warp holds a token's scores in registers, and has a lane for each choice and each group.
inline constexpr int kMaxRoutedExperts = 1024;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxRouterGroups = 32;

/// FP32 values for each token, in rows that may be written to the end of their last 16 bytes.
struct Logits {
  float* data = nullptr;
  std::int64_t stride = 0;
};

/// out = weight(x) + bias. Both matrices' rows are aligned, and may be read to the end of their
/// last 16 bytes.
struct LogitProduct {
  DType dtype;
  ConstMatrix x;
  ConstMatrix weight;
  ConstVector bias;  ///< With no data for none.
  Logits out;
};

/// What Router says of the logits. `ids` and `weights` are [tokens, top_k].
struct ExpertChoice {
  DType dtype = DType::kBFloat16;
  int tokens = 0;
  Logits logits = {};
  int experts = 0;
  int top_k = 0;
  int groups = 1;
  int top_groups = 1;
  Divisor group_size = {};
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = false;
  bool has_fp32_bias = false;
  ConstVector bias = {};  ///< For the choice alone. With no data for none.
  float scale = 1;
  std::int32_t* ids = nullptr;
  float* weights = nullptr;

  /// Whether a group counts by its best two.
  [[nodiscard]] TILEPIPE_HOST_DEVICE bool adds_runner_up() const {
    return bias.data != nullptr && group_size.value > 1;
  }
  /// `total` is the sum of the token's chosen scores.
  [[nodiscard]] TILEPIPE_HOST_DEVICE float divisor(float total) const {
    // Sigmoids may all be zero.
    return renormalize ? total + 1e-20F : 1;
  }
};

/// out += sigmoid(logit) * addend, with one logit for each token. All rows are as in LogitProduct.
struct GatedSum {
  DType dtype;
  Logits logits;
  ConstMatrix addend;
  Matrix out;
};

/// Orders scores as integers above zero, with NaN last, so that any row has a valid choice.
TILEPIPE_HOST_DEVICE std::uint32_t rank_key(float score) {
  constexpr std::uint32_t kSign = 0x80000000;
  const auto bits = std::bit_cast<std::uint32_t>(score + 0.0F);
  if ((bits & ~kSign) > 0x7F800000) return 1;
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}
TILEPIPE_HOST_DEVICE float score_of(std::uint32_t key) {
  constexpr std::uint32_t kSign = 0x80000000;
  return std::bit_cast<float>((key & kSign) != 0 ? key ^ kSign : ~key);
}

}  // namespace tilepipe
