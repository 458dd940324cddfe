// The passes around cuBLASLt's products: the norm; biases, activation and gating in one kernel; and
// the derivative of the last two.
#pragma once

#include "core/activation.hpp"
#include "core/activation_gradient.hpp"
#include "core/passes.hpp"
#include "kernels/small_launch.hpp"

namespace tilepipe::kernels {

/// out = act(gate + gate_bias) * (value + bias), or act(value + bias) without a gate. An operand
/// with no data is absent. The matrices are row-major, and `out` may be either input.
struct Pointwise {
  ConstMatrix value = {};
  ConstMatrix gate = {};
  ConstVector bias = {};
  ConstVector gate_bias = {};
  Matrix out = {};
  ClampSteps clamp = {};
};

cudaError_t launch_pointwise(DType dtype, Activation activation, const Pointwise& operands,
                             const SmallLaunch& launch);

cudaError_t launch_activation_gradient(const ActivationGradient& step, const SmallLaunch& launch);

cudaError_t launch_norm(DType dtype, const RowNorm& norm, const SmallLaunch& launch);

cudaError_t launch_add_norm(DType dtype, const AddNorm& operands, const SmallLaunch& launch);

}  // namespace tilepipe::kernels
