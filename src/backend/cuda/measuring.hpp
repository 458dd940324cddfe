// The GPU's side of random operands and of the FP32 reference. No CUDA types appear here.
// Views lie on the GPU, spans and results on the host. Every function waits for the GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/chain.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe::gpu {

void fill_random(Device device, DType dtype, void* values, std::int64_t count, float scale,
                 std::uint32_t seed);

/// The arguments must be valid.
void quantize_and_wait(Device device, const QuantizeArguments& arguments);

/// The given rows of a matrix, row-major.
std::vector<float> gather_rows(Device device, DType dtype, const ConstMatrix& matrix,
                               std::span<const std::int64_t> rows);

/// Row-major `input` times the transpose of `weight`, in plain FP32.
std::vector<float> reference_product(Device device, DType dtype, std::span<const float> input,
                                     const ConstMatrix& weight,
                                     const std::optional<WeightScales>& scales);

}  // namespace tilepipe::gpu
