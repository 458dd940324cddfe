// The activations, for kernels and host code: each one's name, function and derivative. Each keeps
// NaN and stays finite for large inputs.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/enumerators.hpp"
#include "tilepipe/device/host_device.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe {

/// On a GPU this is one instruction with a relative error of 2^-11, under BF16's own rounding.
TILEPIPE_HOST_DEVICE float fast_tanh(float value) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return std::tanh(value);
#endif
}

/// On a GPU this is formula 7.1.26 of Abramowitz and Stegun: within 1e-7, in half of erff's code.
TILEPIPE_HOST_DEVICE float normal_cdf(float value) {
#ifdef __CUDA_ARCH__
  const float t = __fdividef(1.0F, 1.0F + 0.23164189F * fabsf(value));
  const float series =
      t * (0.127414796F +
           t * (-0.142248368F + t * (0.710706871F + t * (-0.726576014F + t * 0.530702715F))));
  const float tail = series * __expf(-0.5F * value * value);
  return value > 0.0F ? 1.0F - tail : tail;
#else
  return 0.5F * std::erfc(value * -0.70710678F);
#endif
}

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

struct ActivationTraits {
  const char* name = nullptr;
  /// The factor by which it multiplies a large input's relative error.
  int error_gain = 1;
  /// Kernels test for the highest first, which should be the commonest.
  int priority = 0;
};

/// Each has kTraits, forward(), and backward(), which gives the derivative too.
template <Activation>
struct ActivationFunction;

template <>
struct ActivationFunction<Activation::kIdentity> {
  static constexpr ActivationTraits kTraits{.name = "identity", .priority = 3};
  static TILEPIPE_HOST_DEVICE float forward(float x) { return x; }
  static TILEPIPE_HOST_DEVICE ValueAndSlope backward(float x) { return {x, 1.0F}; }
};

template <>
struct ActivationFunction<Activation::kRelu> {
  static constexpr ActivationTraits kTraits{"relu"};
  /// fmaxf would turn NaN into zero.
  static TILEPIPE_HOST_DEVICE float forward(float x) { return x < 0.0F ? 0.0F : x; }
  static TILEPIPE_HOST_DEVICE ValueAndSlope backward(float x) {
    return {forward(x), x <= 0.0F ? 0.0F : 1.0F};
  }
};

template <>
struct ActivationFunction<Activation::kRelu2> {
  static constexpr ActivationTraits kTraits{.name = "relu2", .error_gain = 2};
  static TILEPIPE_HOST_DEVICE float forward(float x) { return x < 0.0F ? 0.0F : x * x; }
  static TILEPIPE_HOST_DEVICE ValueAndSlope backward(float x) {
    return {forward(x), x < 0.0F ? 0.0F : 2.0F * x};
  }
};

template <>
struct ActivationFunction<Activation::kGelu> {
  static constexpr ActivationTraits kTraits{"gelu"};
  static TILEPIPE_HOST_DEVICE float forward(float x) { return x * normal_cdf(x); }
  static TILEPIPE_HOST_DEVICE ValueAndSlope backward(float x) {
    const float cdf = normal_cdf(x);
    return {x * cdf, cdf + x * 0.39894228F * std::exp(-0.5F * (x * x))};
  }
};

template <>
struct ActivationFunction<Activation::kGeluTanh> {
  static constexpr ActivationTraits kTraits{.name = "gelu_tanh", .priority = 1};
  static TILEPIPE_HOST_DEVICE float forward(float x) {
    const float half = 0.5F * x;
    return half + half * fast_tanh(x * (0.79788456F + 0.035677408F * (x * x)));
  }
  static TILEPIPE_HOST_DEVICE ValueAndSlope backward(float x) {
    return times_sigmoid(x, x * (1.59576912F + 0.071354816F * (x * x)),
                         1.59576912F + 0.214064449F * (x * x));
  }
};

template <>
struct ActivationFunction<Activation::kSilu> {
  static constexpr ActivationTraits kTraits{.name = "silu", .priority = 2};
  static TILEPIPE_HOST_DEVICE float forward(float x) {
    const float half = 0.5F * x;
    return half + half * fast_tanh(half);
  }
  static TILEPIPE_HOST_DEVICE ValueAndSlope backward(float x) { return times_sigmoid(x, x, 1.0F); }
};

template <Activation kActivation>
using ActivationConstant = std::integral_constant<Activation, kActivation>;

/// Returns `visit(ActivationConstant<activation>{})`. Every list of the activations follows from
/// it.
template <typename Visit>
TILEPIPE_HOST_DEVICE constexpr auto visit_activation(Activation activation, Visit visit) {
  switch (activation) {
    case Activation::kIdentity: break;
    case Activation::kRelu: return visit(ActivationConstant<Activation::kRelu>{});
    case Activation::kRelu2: return visit(ActivationConstant<Activation::kRelu2>{});
    case Activation::kGelu: return visit(ActivationConstant<Activation::kGelu>{});
    case Activation::kGeluTanh: return visit(ActivationConstant<Activation::kGeluTanh>{});
    case Activation::kSilu: return visit(ActivationConstant<Activation::kSilu>{});
  }
  return visit(ActivationConstant<Activation::kIdentity>{});
}

constexpr ActivationTraits traits(Activation activation) {
  return visit_activation(activation, [&](auto constant) {
    return constant == activation ? ActivationFunction<constant.value>::kTraits
                                  : ActivationTraits{};
  });
}

inline constexpr auto kActivations = enumerators<Activation>();

template <Activation kActivation>
TILEPIPE_HOST_DEVICE float activate(float value) {
  return ActivationFunction<kActivation>::forward(value);
}

TILEPIPE_HOST_DEVICE float activate(Activation activation, float value) {
  return visit_activation(activation,
                          [&](auto constant) { return activate<constant.value>(value); });
}

/// A GateClamp, ready to apply.
struct ClampSteps {
  GateClamp clamp = {};
  float inverse_alpha = 1 / clamp.alpha;
  bool is_needed = clamp != GateClamp{};

  /// Gives the gate and up as the activation and the product take them. Both keep NaN.
  TILEPIPE_HOST_DEVICE void apply(float& gate, float& up) const {
    gate = clamp.alpha * (gate > clamp.limit ? clamp.limit : gate);
    up = up > clamp.limit ? clamp.limit : up;
    up = ((up < -clamp.limit ? -clamp.limit : up) + clamp.up_offset) * inverse_alpha;
  }
};

}  // namespace tilepipe
