#pragma once

#include <algorithm>

#include "core/activation.hpp"
#include "kernels/ptx/basics.cuh"

namespace tilepipe::kernels {

consteval Activation activation_in_place(int place) {
  auto order = kActivations;
  std::ranges::sort(order, {},
                    [](Activation each) { return std::pair(-traits(each).priority, each); });
  return order[place];
}

/// As visit_activation(), but it tests the commonest first: an epilogue mostly runs from a cold
/// instruction cache, where each jump of a switch's search is a miss.
template <int kPlace = 0>
TILEPIPE_DEVICE void with_activation(Activation activation, auto action) {
  constexpr Activation kOwn = activation_in_place(kPlace);
  if constexpr (kPlace + 1 == std::tuple_size_v<decltype(kActivations)>) {
    action(ActivationConstant<kOwn>{});
  } else {
    if (activation == kOwn) return action(ActivationConstant<kOwn>{});
    with_activation<kPlace + 1>(activation, action);
  }
}

}  // namespace tilepipe::kernels
