// The step of a block's backward pass that lies between its GEMMs, for kernels and host code.
#pragma once

#include "core/activation.hpp"

namespace tilepipe {

/// Three matrices of one shape, with contiguous rows, each overwritten in place.
struct ActivationGradient {
  DType dtype = DType::kBFloat16;
  Activation activation = Activation::kIdentity;
  /// Up's result, bias included, and then its gradient.
  Matrix up = {};
  /// The same for the gate. It has no data if there is no gate.
  Matrix gate = {};
  /// The gradient of the hidden activations, and then those themselves if they are wanted.
  Matrix hidden = {};
  bool wants_hidden = true;
};

/// One position of the three matrices.
struct GradientElement {
  float up;
  float gate;
  float hidden;
};

TILEPIPE_HOST_DEVICE GradientElement step_back(Activation activation, bool gated,
                                               GradientElement given) {
  const auto [value, slope] = visit_activation(activation, [&](auto constant) {
    return ActivationFunction<constant.value>::backward(gated ? given.gate : given.up);
  });
  if (!gated) return {given.hidden * slope, 0.0F, value};
  return {given.hidden * value, given.hidden * given.up * slope, value * given.up};
}

}  // namespace tilepipe
