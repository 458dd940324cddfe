// Conversion to and from 4 bits, by the functions that the CPU runs too.
#include "core/four_bit.hpp"
#include "kernels/common/value_run.cuh"
#include "kernels/quantize.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kConversionThreads = 256;

/// Calls `visit` with the start of each of this thread's runs of `width` columns.
template <typename Visit>
__device__ __forceinline__ void for_each_run(const ConstMatrices& view, std::int64_t width,
                                             Visit visit) {
  const std::int64_t across = ceil_div(view.columns, width);
  for (std::int64_t index = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       index < view.count * view.rows * across; index += std::int64_t{gridDim.x} * blockDim.x) {
    const std::int64_t row = index / across;
    visit(fp8::Position{row / view.rows, row % view.rows, index % across * width});
  }
}

__global__ void reset_global_scales_kernel(const QuantizeArguments job) {
  for_each_run({nullptr, job.source.count, 1, 1}, 1, [&](fp8::Position at) {
    *four_bit::global_scale_at(job.out.scales, at.matrix) = four_bit::global_scale_for(0);
  });
}

/// Positive floats compare as their bits do, and the order of the maxima does not matter.
__global__ void raise_global_scales_kernel(const QuantizeArguments job, std::int64_t width) {
  for_each_run(job.source, width, [&](fp8::Position at) {
    const float scale = four_bit::global_scale_for(four_bit::range_of(job, at, width).peak());
    atomicMax(
        reinterpret_cast<std::uint32_t*>(four_bit::global_scale_at(job.out.scales, at.matrix)),
        fp8::bits_of(scale));
  });
}

__global__ void quantize_groups_kernel(const QuantizeArguments job, std::int64_t width) {
  for_each_run(job.source, width, [&](fp8::Position at) { four_bit::quantize_group(job, at); });
}

/// A run never crosses from one group to the next.
__global__ void __launch_bounds__(kConversionThreads, 1)
    dequantize_runs_kernel(const DequantizeArguments job) {
  for_each_run(job.out, kRunValues, [&](fp8::Position at) {
    const four_bit::Group group = four_bit::group_at(job.scales, at);
    Run<float> run{};
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) {
      if (at.column + i < job.out.columns)
        run.values[i] =
            group.value_of(four_bit::code_at(job.bytes, {at.matrix, at.row, at.column + i}));
    }
    store_wide(job.out, job.type, at, run);
  });
}

template <typename... Parameters>
cudaError_t launch_over(const ConstMatrices& view, std::int64_t width, cudaStream_t stream,
                        void (*kernel)(Parameters...), Parameters... parameters) {
  constexpr std::int64_t kMostConversionBlocks = 1 << 16;
  const std::int64_t runs = view.count * view.rows * ceil_div(view.columns, width);
  if (runs == 0) return cudaSuccess;
  const std::int64_t blocks = smaller(ceil_div(runs, kConversionThreads), kMostConversionBlocks);
  kernel<<<blocks, kConversionThreads, 0, stream>>>(parameters...);
  return cudaGetLastError();
}

}  // namespace

cudaError_t launch_four_bit_conversion(const QuantizeArguments& arguments, cudaStream_t stream) {
  const FormatTraits format = traits(arguments.out.scales.recipe);
  const ConstMatrices& source = arguments.source;
  cudaError_t status = cudaSuccess;
  if (format.has_global_scale) {
    constexpr std::int64_t kPeakWidth = 256;
    status = launch_over({nullptr, source.count, 1, 1}, 1, stream, reset_global_scales_kernel,
                         arguments);
    if (status == cudaSuccess)
      status = launch_over(source, kPeakWidth, stream, raise_global_scales_kernel, arguments,
                           kPeakWidth);
  }
  if (status != cudaSuccess) return status;
  return launch_over(source, format.block_columns, stream, quantize_groups_kernel, arguments,
                     format.block_columns);
}

cudaError_t launch_four_bit_conversion(const DequantizeArguments& arguments, cudaStream_t stream) {
  return launch_over(arguments.out, kRunValues, stream, dequantize_runs_kernel, arguments);
}

}  // namespace tilepipe::kernels
