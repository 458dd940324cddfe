// A thread block takes squares of 128 x 128 values, each in four bands of 32 rows, and a thread one
// run of each band. A run never crosses from one scale to the next.
#include "core/arithmetic.hpp"
#include "kernels/common/value_run.cuh"
#include "kernels/quantize.hpp"

namespace tilepipe::kernels {
namespace {

using fp8::Position;

constexpr int kSide = fp8::kBlockSide;
constexpr int kBandRows = fp8::kMxValues;
constexpr int kRunsAcross = kSide / kRunValues;
constexpr int kThreads = kBandRows * kRunsAcross;
constexpr int kRunsPerMxBlock = fp8::kMxValues / kRunValues;
constexpr int kWarpLanes = 32;
constexpr std::int64_t kMostBlocks = 1 << 16;

/// The source and one result.
struct Conversion {
  WideType type;
  ConstMatrices source;
  Quantized out;
};

/// With FP32 scales, a block is a square or spans squares. Microscaling has a kernel of its own.
constexpr bool has_kernels(Recipe recipe) {
  const FormatTraits format = traits(recipe);
  if (format.bits == 4) return true;
  if (format.scale_type == ScaleType::kE8M0)
    return format.block_rows == 1 && format.block_columns == fp8::kMxValues;
  return format.block_columns >= kSide;
}
static_assert(std::ranges::all_of(kRecipes, has_kernels));

__host__ __device__ std::int64_t squares_of(const ConstMatrices& view) {
  return view.count * ceil_div(view.rows, kSide) * ceil_div(view.columns, kSide);
}

/// Calls `visit` with the corner of each of this block's squares, on all threads alike.
template <typename Visit>
__device__ __forceinline__ void for_each_square(const ConstMatrices& view, Visit visit) {
  const std::int64_t across = ceil_div(view.columns, kSide);
  const std::int64_t down = ceil_div(view.rows, kSide);
  for (std::int64_t index = blockIdx.x; index < squares_of(view); index += gridDim.x) {
    visit(Position{index / across / down, index / across % down * kSide, index % across * kSide});
  }
}

/// Calls `visit` with this thread's run in each band. The run may lie outside the view.
template <typename Visit>
__device__ __forceinline__ void for_each_band(const ConstMatrices& view, Position corner,
                                              Visit visit) {
  const std::int64_t end = smaller(view.rows, corner.row + kSide);
  for (std::int64_t top = corner.row; top < end; top += kBandRows) {
    visit(Position{corner.matrix, top + threadIdx.x / kRunsAcross,
                   corner.column + threadIdx.x % kRunsAcross * kRunValues});
  }
}

/// The largest value among kLanes neighbouring lanes. The whole warp must call it.
template <int kLanes>
__device__ __forceinline__ std::uint32_t largest_among(std::uint32_t value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = max(value, __shfl_xor_sync(0xFFFFFFFF, value, step));
  }
  return value;
}

__device__ __forceinline__ std::uint32_t finite_peak(const Conversion& job, Position at) {
  const Run<float> run = load_wide(job.source, job.type, at);
  std::uint32_t peak = 0;
#pragma unroll
  for (const float value : run.values) peak = max(peak, fp8::finite_magnitude_bits(value));
  return peak;
}

/// The FP32 scale that fits a whole square. The whole block must call it.
__device__ __forceinline__ float square_scale(const Conversion& job, Position corner) {
  constexpr int kWarps = kThreads / kWarpLanes;
  __shared__ std::uint32_t warp_peaks[kWarps];
  std::uint32_t peak = 0;
  for_each_band(job.source, corner, [&](Position at) { peak = max(peak, finite_peak(job, at)); });
  peak = largest_among<kWarpLanes>(peak);
  if (threadIdx.x % kWarpLanes == 0) warp_peaks[threadIdx.x / kWarpLanes] = peak;
  __syncthreads();
  peak = largest_among<kWarps>(warp_peaks[threadIdx.x % kWarps]);
  __syncthreads();  // The next square writes the peaks again.
  return fp8::float_scale(job.out.scales.format, peak);
}

__device__ __forceinline__ float* float_scale_at(const Scales& scales, Position at) {
  return static_cast<float*>(scales.data) + fp8::scale_offset(scales, at);
}

__device__ __forceinline__ void encode_run(const Conversion& job, Position at, float scale) {
  store_run(job.out.bytes, at, transform(load_wide(job.source, job.type, at), [&](float value) {
              return fp8::encode(job.out.scales.format, value / scale);
            }));
}

/// A block that is no square takes three launches: reset, raise and apply the scales.
__global__ void reset_scales_kernel(const Scales scales, std::int64_t count, const ScaleGrid grid) {
  const std::int64_t size = grid.rows * grid.columns;
  for (std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count * size;
       index += std::int64_t{gridDim.x} * kThreads) {
    const Position at{index / size, index % size / grid.columns, index % grid.columns};
    static_cast<float*>(scales.data)[fp8::offset_in(scales, at)] = fp8::kLeastScale;
  }
}

/// kSpansSquares: all rows of a square have one scale.
template <bool kSpansSquares>
__global__ void __launch_bounds__(kThreads) raise_scales_kernel(const Conversion job) {
  // Positive floats compare as their bits do, and the order of the maxima does not matter.
  const auto raise = [&](Position at, float scale) {
    atomicMax(reinterpret_cast<std::uint32_t*>(float_scale_at(job.out.scales, at)),
              fp8::bits_of(scale));
  };
  for_each_square(job.source, [&](Position corner) {
    if (kSpansSquares) {
      const float scale = square_scale(job, corner);
      if (threadIdx.x == 0) raise(corner, scale);
      return;
    }
    for_each_band(job.source, corner, [&](Position at) {
      const std::uint32_t peak = largest_among<kRunsAcross>(finite_peak(job, at));
      if (at.column == corner.column && contains(job.source, at)) {
        raise(at, fp8::float_scale(job.out.scales.format, peak));
      }
    });
  });
}

__global__ void __launch_bounds__(kThreads) apply_scales_kernel(const Conversion job) {
  for_each_square(job.source, [&](Position corner) {
    for_each_band(job.source, corner, [&](Position at) {
      if (contains(job.source, at)) encode_run(job, at, *float_scale_at(job.out.scales, at));
    });
  });
}

/// The second reading of a square finds it in the cache.
__global__ void __launch_bounds__(kThreads) quantize_blocks_kernel(const Conversion job) {
  for_each_square(job.source, [&](Position corner) {
    const float scale = square_scale(job, corner);
    if (threadIdx.x == 0) *float_scale_at(job.out.scales, corner) = scale;
    for_each_band(job.source, corner, [&](Position at) { encode_run(job, at, scale); });
  });
}

/// Neighbouring lanes hold the runs of one block. The whole warp must call it.
__device__ __forceinline__ void store_mx(const Quantized& out, Position at, const Run<float>& run) {
  std::uint32_t peak = 0;
#pragma unroll
  for (const float value : run.values) peak = max(peak, fp8::magnitude_bits(value));
  const Fp8Format format = out.scales.format;
  const std::uint8_t scale =
      fp8::e8m0_scale(fp8::encoding_of(format).largest, largest_among<kRunsPerMxBlock>(peak));
  if (at.column % fp8::kMxValues == 0 && contains(out.bytes, at)) {
    static_cast<std::uint8_t*>(out.scales.data)[fp8::scale_offset(out.scales, at)] = scale;
  }
  const float reciprocal = fp8::e8m0_reciprocal(scale);
  store_run(out.bytes, at,
            transform(run, [&](float value) { return fp8::encode(format, value * reciprocal); }));
}

/// Each column of a band is one block of the transpose, which is left out if it has no data.
__global__ void __launch_bounds__(kThreads, 2)
    quantize_mx_kernel(const Conversion job, const Quantized transposed) {
  __shared__ float band[kBandRows][kSide + 1];
  for_each_square(job.source, [&](Position corner) {
    for_each_band(job.source, corner, [&](Position at) {
      Run<float> run = load_wide(job.source, job.type, at);
      store_mx(job.out, at, run);
      if (transposed.bytes.data == nullptr) return;

      const int row = threadIdx.x / kRunsAcross;
      const int left = threadIdx.x % kRunsAcross * kRunValues;
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) band[row][left + i] = run.values[i];
      __syncthreads();
      const int column = threadIdx.x / kRunsPerMxBlock;
      const int top = threadIdx.x % kRunsPerMxBlock * kRunValues;
#pragma unroll
      for (int i = 0; i < kRunValues; ++i) run.values[i] = band[top + i][column];
      __syncthreads();  // The next band takes its place.
      store_mx(transposed, {at.matrix, corner.column + column, at.row - row + top}, run);
    });
  });
}

__global__ void __launch_bounds__(kThreads) dequantize_kernel(const DequantizeArguments job) {
  for_each_square(job.bytes, [&](Position corner) {
    for_each_band(job.bytes, corner, [&](Position at) {
      if (!contains(job.bytes, at)) return;
      const float scale = fp8::scale_of(job.scales, at);
      const auto expand = [&](std::uint8_t byte) {
        return fp8::decode(job.scales.format, byte) * scale;
      };
      store_wide(job.out, job.type, at, transform(load_run<std::uint8_t>(job.bytes, at), expand));
    });
  });
}

template <typename... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), std::int64_t blocks, cudaStream_t stream,
                   Parameters... parameters) {
  if (blocks == 0) return cudaSuccess;
  kernel<<<smaller(blocks, kMostBlocks), kThreads, 0, stream>>>(parameters...);
  return cudaGetLastError();
}

}  // namespace

cudaError_t launch_conversion(const QuantizeArguments& arguments, cudaStream_t stream) {
  const Conversion job{arguments.type, arguments.source, arguments.out};
  const Recipe recipe = job.out.scales.recipe;
  const FormatTraits format = traits(recipe);
  if (format.bits == 4) return launch_four_bit_conversion(arguments, stream);
  const std::int64_t squares = squares_of(job.source);
  if (format.scale_type == ScaleType::kE8M0) {
    return launch(quantize_mx_kernel, squares, stream, job,
                  arguments.transposed.value_or(Quantized{}));
  }
  if (format.block_rows == kSide && format.block_columns == kSide)
    return launch(quantize_blocks_kernel, squares, stream, job);

  const std::int64_t count = job.source.count;
  const ScaleGrid grid = scale_grid(recipe, job.source.rows, job.source.columns);
  cudaError_t status =
      launch(reset_scales_kernel, ceil_div(count * grid.rows * grid.columns, kThreads), stream,
             job.out.scales, count, grid);
  const auto raise =
      format.block_rows >= kSide ? raise_scales_kernel<true> : raise_scales_kernel<false>;
  if (status == cudaSuccess) status = launch(raise, squares, stream, job);
  if (status == cudaSuccess) status = launch(apply_scales_kernel, squares, stream, job);
  return status;
}

cudaError_t launch_conversion(const DequantizeArguments& arguments, cudaStream_t stream) {
  if (traits(arguments.scales.recipe).bits == 4)
    return launch_four_bit_conversion(arguments, stream);
  return launch(dequantize_kernel, squares_of(arguments.bytes), stream, arguments);
}

}  // namespace tilepipe::kernels
