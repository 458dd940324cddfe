// All that a transformer does between two attention calls. The call behaves as those in
// operations.hpp do, and the parts only refer to the caller's tensors.
#pragma once

#include <variant>

#include "tilepipe/experts.hpp"

namespace tilepipe {

/// weight(v) + bias. With scales the weight is quantised, and its view is of bytes.
struct Linear {
  ConstMatrix weight = {};  ///< [out, in]
  std::optional<ConstVector> bias = std::nullopt;
  std::optional<ConstScales> scales = std::nullopt;
};

/// v / sqrt(mean(v * v) + eps) * (offset + weight) for each token.
struct Norm {
  ConstVector weight = {};
  float eps = 1e-6F;
  float offset = 0;  ///< Gemma's is 1.

  friend bool operator==(const Norm&, const Norm&) = default;
};

/// down(act(gate(v)) * up(v)), or down(act(up(v))) without a gate, as in MlpArguments.
struct Mlp {
  ConstMatrix up = {};    ///< [intermediate, hidden]
  ConstMatrix down = {};  ///< [hidden, intermediate]
  Activation activation = Activation::kIdentity;
  std::optional<ConstMatrix> gate = std::nullopt;
  std::optional<ConstVector> up_bias = std::nullopt;
  std::optional<ConstVector> gate_bias = std::nullopt;
  std::optional<ConstVector> down_bias = std::nullopt;
  std::optional<ConstScales> up_scales = std::nullopt;
  std::optional<ConstScales> gate_scales = std::nullopt;
  std::optional<ConstScales> down_scales = std::nullopt;
  GateClamp clamp = {};
};

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid };

/// Chooses for each token the `top_k` experts of the largest score + choice_bias, in FP32. A tie
/// goes to the lower index. An expert's weight is its score, over the sum of the chosen ones' if
/// `renormalize`, times `scale`.
struct Router {
  ConstMatrix weight = {};  ///< [experts, hidden]
  int top_k = 1;
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = true;
  std::optional<ConstVector> bias = std::nullopt;         ///< On the logits.
  std::optional<ConstVector> choice_bias = std::nullopt;  ///< Of the call's dtype, or of FP32.
  bool has_fp32_choice_bias = false;
  /// Only experts in the best `top_groups` of so many equal runs can be chosen. A group counts by
  /// its best expert, or with a choice_bias by the sum of its best two.
  int groups = 1;
  int top_groups = 1;
  float scale = 1;
};

/// The experts that the router chooses, as in MoeArguments, plus sigmoid(shared_gate(v)) *
/// shared(v).
struct Moe {
  ConstMatrices gate_up = {};
  ConstMatrices down = {};
  Activation activation = Activation::kSilu;
  Router router = {};
  std::optional<Mlp> shared = std::nullopt;
  std::optional<Linear> shared_gate = std::nullopt;  ///< [1, hidden], and not quantised.
  bool gated = true;
  bool interleaved = false;
  GateClamp clamp = {};
  std::optional<ConstMatrix> gate_up_bias = std::nullopt;
  std::optional<ConstMatrix> down_bias = std::nullopt;
  std::optional<ConstScales> gate_up_scales = std::nullopt;
  std::optional<ConstScales> down_scales = std::nullopt;
  std::optional<ConstVector> expert_map = std::nullopt;  ///< With a value for each router row.
  bool weights_on_input = false;
};

inline constexpr std::size_t kMaxNextProjections = 4;

///     r = residual + out_norm(out_proj(x))
///     out = r + block_norm(block(norm(r)))
///     next_out[i] = next_proj[i](next_norm(out))
///
/// A part that is left out is the identity, and a missing residual is zero. `out` may be `x` or
/// `residual` itself; any other overlap of an output is refused.
struct LayerArguments {
  DType dtype = DType::kBFloat16;
  ConstMatrix x = {};                                  ///< [tokens, the inputs of out_proj]
  std::optional<ConstMatrix> residual = std::nullopt;  ///< [tokens, hidden]
  std::optional<Linear> out_proj = std::nullopt;
  std::optional<Norm> out_norm = std::nullopt;
  std::optional<Norm> norm = std::nullopt;
  std::variant<Mlp, Moe> block = {};
  std::optional<Norm> block_norm = std::nullopt;
  std::optional<Norm> next_norm = std::nullopt;
  std::span<const Linear> next_proj = {};
  Matrix out = {};  ///< [tokens, hidden]
  /// One for each of `next_proj`. Without those it has one if there is a `next_norm`.
  std::span<const Matrix> next_out = {};
};

std::size_t workspace_size(const LayerArguments& arguments, const Execution& execution);

/// On sm_90, few tokens are one launch.
void layer(const LayerArguments& arguments, const Execution& execution);

}  // namespace tilepipe
