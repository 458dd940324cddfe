// Conversion to and from FP8. Both take validated arguments and return the launches' status.
#pragma once

#include <cuda_runtime_api.h>

#include "tilepipe/quantize.hpp"

namespace tilepipe::kernels {

cudaError_t launch_conversion(const QuantizeArguments& arguments, cudaStream_t stream);
cudaError_t launch_conversion(const DequantizeArguments& arguments, cudaStream_t stream);

/// The part of those for 4-bit recipes.
cudaError_t launch_four_bit_conversion(const QuantizeArguments& arguments, cudaStream_t stream);
cudaError_t launch_four_bit_conversion(const DequantizeArguments& arguments, cudaStream_t stream);

}  // namespace tilepipe::kernels
