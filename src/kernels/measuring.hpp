// The small kernels that measurements need: random data, an FP32 reference and a spacer.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/chain.hpp"

namespace tilepipe::kernels {

/// values[i] = scale * random_normal(seed, i), on the default stream.
cudaError_t launch_fill_random(DType dtype, void* values, std::int64_t count, float scale,
                               std::uint32_t seed);

/// result[i][j] = matrix[rows[i]][j], on the default stream.
cudaError_t launch_gather_rows(DType dtype, const ConstMatrix& matrix, const std::int64_t* rows,
                               std::int64_t row_count, float* result);

/// result[i][j] = the sum over k of input[i][k] * weight[j][k], on the default stream. The weight
/// is quantised unless the data of its scales is null.
cudaError_t launch_reference_product(DType dtype, const float* input, std::int64_t row_count,
                                     const ConstMatrix& weight, const WeightScales& scales,
                                     float* result);

/// One thread that adds to the counter: the least that could lie between two blocks of a model.
cudaError_t launch_spacer(unsigned* counter, cudaStream_t stream);

}  // namespace tilepipe::kernels
