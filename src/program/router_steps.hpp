// Gives a router's steps their places in the workspace.
#pragma once

#include "core/arena.hpp"
#include "core/layer.hpp"

namespace tilepipe {

inline Logits take_logits(Arena& arena, std::int64_t tokens, std::int64_t count) {
  const std::int64_t stride = round_up(count, kStoreUnit);
  return {static_cast<float*>(arena.take(tokens * stride * sizeof(float))), stride};
}

inline ExpertChoice take_choice(Arena& arena, const LayerCall& call) {
  const Router& router = call.routed->router;
  const auto experts = static_cast<int>(router.weight.rows);
  const std::int64_t slots = call.x.rows * router.top_k;
  return {.dtype = call.dtype,
          .tokens = static_cast<int>(call.x.rows),
          .logits = take_logits(arena, call.x.rows, experts),
          .experts = experts,
          .top_k = router.top_k,
          .groups = router.groups,
          .top_groups = router.top_groups,
          .group_size = {experts / router.groups},
          .scoring = router.scoring,
          .renormalize = router.renormalize,
          .has_fp32_bias = router.has_fp32_choice_bias,
          .bias = router.choice_bias.value_or(ConstVector{}),
          .scale = router.scale,
          .ids = static_cast<std::int32_t*>(arena.take(slots * sizeof(std::int32_t))),
          .weights = static_cast<float*>(arena.take(slots * sizeof(float)))};
}

/// The call's experts, as they take `x` by that choice.
inline Experts chosen_experts(const LayerCall& call, const ExpertChoice& choice,
                              const ConstMatrix& x) {
  Experts experts = call.routed->experts;
  experts.chain.x = x;
  experts.choices.ids = {choice.ids, choice.tokens, choice.top_k};
  experts.choices.weights = {choice.weights, choice.tokens, choice.top_k};
  experts.choices.has_fp32_weights = true;
  return experts;
}

}  // namespace tilepipe
