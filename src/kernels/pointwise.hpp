// The passes around cuBLASLt's products: the norm; biases, activation and gating in one kernel; and
// the derivative of the last two.
#pragma once

#include <cuda_runtime_api.h>

#include "core/activation.hpp"
#include "core/activation_gradient.hpp"
#include "core/passes.hpp"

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
                             cudaStream_t stream);

cudaError_t launch_activation_gradient(const ActivationGradient& step, cudaStream_t stream);

cudaError_t launch_norm(DType dtype, const RowNorm& norm, cudaStream_t stream);

cudaError_t launch_add_norm(DType dtype, const AddNorm& operands, cudaStream_t stream);

}  // namespace tilepipe::kernels
