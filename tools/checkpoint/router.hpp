// A checkpoint's router, applied on the host in FP32.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tilepipe::checkpoint {

enum class Score : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouterRule {
  Score score = Score::kSoftmax;
  int top_k = 1;
  /// The chosen scores are divided by their sum, and then multiplied by `scale`.
  bool normalises = false;
  float scale = 1;
  /// Only experts in the best `top_groups` can be chosen. A group counts by the sum of its
  /// `group_leaders` best experts.
  int groups = 1;
  int top_groups = 1;
  int group_leaders = 2;
  /// The weight multiplies the expert's input, and not its output.
  bool weighs_input = false;
  float shared_scale = 1;
};

struct HostRouter {
  RouterRule rule = {};
  std::vector<float> weight = {};  ///< [experts, hidden]
  /// Each of these three may be empty.
  std::vector<float> bias = {};
  std::vector<float> choice_bias = {};  ///< Added to the scores only to choose.
  std::vector<float> shared_gate = {};  ///< [hidden]
};

struct TokenRoute {
  std::vector<int> ids = {};
  std::vector<float> weights = {};
  float shared_weight = 1;
};

/// Of equal scores, the lower id wins. Throws InvalidArgument if a logit overflows.
TokenRoute route_token(const HostRouter& router, std::span<const float> x);

}  // namespace tilepipe::checkpoint
