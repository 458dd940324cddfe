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

struct ValueAndSlope {
  float value;
  float slope;
};

/// Of input * sigmoid(logit), where the logit changes with the input at `logit_slope`.
TILEPIPE_HOST_DEVICE ValueAndSlope times_sigmoid(float input, float logit, float logit_slope) {
#ifdef __CUDA_ARCH__
  const float sigmoid = __fdividef(1.0F, 1.0F + __expf(-logit));
#else
  const float sigmoid = 1.0F / (1.0F + std::exp(-logit));
#endif
  const float bell = sigmoid * (1.0F - sigmoid);
  // Far out the bell is zero, and what it multiplies may have overflowed.
  return {input * sigmoid, bell > 0.0F ? sigmoid + input * logit_slope * bell : sigmoid};
}

TILEPIPE_HOST_DEVICE ValueAndSlope value_and_slope(Activation activation, float input) {
  const float square = input * input;
  const float rectified = activate<Activation::kRelu>(input);
  switch (activation) {
    case Activation::kRelu: return {rectified, input <= 0.0F ? 0.0F : 1.0F};
    case Activation::kRelu2: return {rectified * rectified, 2.0F * rectified};
    case Activation::kGelu: {
      const float cdf = normal_cdf(input);
      return {input * cdf, cdf + input * 0.39894228F * std::exp(-0.5F * square)};
    }
    case Activation::kGeluTanh:
      return times_sigmoid(input, input * (1.59576912F + 0.071354816F * square),
                           1.59576912F + 0.214064449F * square);
    case Activation::kSilu: return times_sigmoid(input, input, 1.0F);
    case Activation::kIdentity: break;
  }
  return {input, 1.0F};
}

TILEPIPE_HOST_DEVICE GradientElement step_back(Activation activation, bool gated,
                                               GradientElement given) {
  const auto [value, slope] = value_and_slope(activation, gated ? given.gate : given.up);
  if (!gated) return {given.hidden * slope, 0.0F, value};
  return {given.hidden * value, given.hidden * given.up * slope, value * given.up};
}

}  // namespace tilepipe
