#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/four_bit.hpp"
#include "kernels/common/element.cuh"
#include "kernels/measuring.hpp"
#include "kernels/random_normal.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kMeasuringThreads = 256;
constexpr std::int64_t kMaxBlocks = 1 << 14;
constexpr int kTile = 32;

cudaLaunchConfig_t strided_launch(std::int64_t elements) {
  const std::int64_t blocks = std::min(elements / kMeasuringThreads + 1, kMaxBlocks);
  return {.gridDim = dim3(static_cast<unsigned>(blocks)), .blockDim = dim3(kMeasuringThreads)};
}

unsigned tiles(std::int64_t extent) {
  return static_cast<unsigned>(ceil_div(extent, kTile));
}

__device__ float value_at(DType dtype, const ConstMatrix& matrix, std::int64_t row,
                          std::int64_t column) {
  const auto* values = static_cast<const std::uint16_t*>(matrix.data);
  return widen(dtype, values[row * matrix.row_stride + column * matrix.column_stride]);
}

__global__ void fill_random(DType dtype, std::uint16_t* values, std::int64_t count, float scale,
                            std::uint32_t seed) {
  for (std::int64_t i = blockIdx.x * kMeasuringThreads + threadIdx.x; i < count;
       i += gridDim.x * kMeasuringThreads) {
    values[i] = narrow(dtype, scale * random_normal(seed, i));
  }
}

__global__ void gather_rows(DType dtype, ConstMatrix matrix, const std::int64_t* rows,
                            std::int64_t count, float* result) {
  for (std::int64_t i = blockIdx.x * kMeasuringThreads + threadIdx.x; i < count;
       i += gridDim.x * kMeasuringThreads) {
    result[i] = value_at(dtype, matrix, rows[i / matrix.columns], i % matrix.columns);
  }
}

// One thread for each result. It shares no code with the kernels that it checks.
__global__ void __launch_bounds__(kTile* kTile)
    reference_product(DType dtype, const float* input, std::int64_t row_count, ConstMatrix weight,
                      WeightScales scales, float* result) {
  __shared__ float input_tile[kTile][kTile];
  __shared__ float weight_tile[kTile][kTile + 1];  // The padding avoids bank conflicts.
  const std::int64_t row = std::int64_t{blockIdx.y} * kTile + threadIdx.y;
  const std::int64_t first_output = std::int64_t{blockIdx.x} * kTile;
  const std::int64_t loaded_output = first_output + threadIdx.y;
  const auto weight_at = [&](std::int64_t k) {
    return scales.scales.data == nullptr ? value_at(dtype, weight, loaded_output, k)
                                         : value_of(weight, scales, loaded_output, k);
  };

  const bool is_packed =
      scales.scales.data != nullptr && trait<&FormatTraits::bits>(scales.scales.recipe) == 4;
  const std::int64_t inputs = is_packed ? 2 * weight.columns : weight.columns;

  float sum = 0;
  for (std::int64_t first_k = 0; first_k < inputs; first_k += kTile) {
    const std::int64_t k = first_k + threadIdx.x;
    const bool inside = k < inputs;
    input_tile[threadIdx.y][threadIdx.x] =
        inside && row < row_count ? input[row * inputs + k] : 0.0F;
    weight_tile[threadIdx.y][threadIdx.x] =
        inside && loaded_output < weight.rows ? weight_at(k) : 0.0F;
    __syncthreads();
    for (int i = 0; i < kTile; ++i) sum += input_tile[threadIdx.y][i] * weight_tile[threadIdx.x][i];
    __syncthreads();
  }
  const std::int64_t output = first_output + threadIdx.x;
  if (row < row_count && output < weight.rows) result[row * weight.rows + output] = sum;
}

__global__ void spacer(unsigned* counter) {
  ++*counter;
}

}  // namespace

cudaError_t launch_fill_random(DType dtype, void* values, std::int64_t count, float scale,
                               std::uint32_t seed) {
  const cudaLaunchConfig_t launch = strided_launch(count);
  return cudaLaunchKernelEx(&launch, fill_random, dtype, static_cast<std::uint16_t*>(values), count,
                            scale, seed);
}

cudaError_t launch_gather_rows(DType dtype, const ConstMatrix& matrix, const std::int64_t* rows,
                               std::int64_t row_count, float* result) {
  const std::int64_t count = row_count * matrix.columns;
  const cudaLaunchConfig_t launch = strided_launch(count);
  return cudaLaunchKernelEx(&launch, gather_rows, dtype, matrix, rows, count, result);
}

cudaError_t launch_reference_product(DType dtype, const float* input, std::int64_t row_count,
                                     const ConstMatrix& weight, const WeightScales& scales,
                                     float* result) {
  const cudaLaunchConfig_t launch{.gridDim = dim3(tiles(weight.rows), tiles(row_count)),
                                  .blockDim = dim3(kTile, kTile)};
  return cudaLaunchKernelEx(&launch, reference_product, dtype, input, row_count, weight, scales,
                            result);
}

cudaError_t launch_spacer(unsigned* counter, cudaStream_t stream) {
  const cudaLaunchConfig_t launch{.gridDim = dim3(1), .blockDim = dim3(1), .stream = stream};
  return cudaLaunchKernelEx(&launch, spacer, counter);
}

}  // namespace tilepipe::kernels
