// The passes that run apart from a GEMM's launch: norms, scaling, the activation with its biases
// and gate, and its derivative.
#pragma once

#include "core/activation.hpp"
#include "core/activation_gradient.hpp"
#include "core/experts.hpp"
#include "core/passes.hpp"
#include "kernels/small_launch.hpp"

namespace tilepipe::kernels {

cudaError_t launch_pointwise(DType dtype, Activation activation, const Pointwise& operands,
                             const SmallLaunch& launch);

cudaError_t launch_scaling(const ScaledRows& rows, const SmallLaunch& launch);

cudaError_t launch_activation_gradient(const ActivationGradient& step, const SmallLaunch& launch);

cudaError_t launch_norm(DType dtype, const RowNorm& norm, const SmallLaunch& launch);

cudaError_t launch_add_norm(DType dtype, const AddNorm& operands, const SmallLaunch& launch);

}  // namespace tilepipe::kernels
