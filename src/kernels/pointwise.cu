#include "core/activation.hpp"
#include "core/arithmetic.hpp"
#include "kernels/common/add_norm.cuh"
#include "kernels/common/element.cuh"
#include "kernels/common/row_pass.cuh"
#include "kernels/pointwise.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kPointwiseThreads = 256;
constexpr int kChunkElements = 8;

/// One thread's elements of one row. They stay packed until they are used, so that no operand's
/// load waits for another's.
struct Chunk {
  std::uint32_t pairs[kChunkElements / 2] = {};

  __device__ std::uint16_t get(int i) const {
    return static_cast<std::uint16_t>(pairs[i / 2] >> (i % 2 * 16));
  }
  /// Each element is set once at most.
  __device__ void set(int i, std::uint32_t bits) { pairs[i / 2] |= bits << (i % 2 * 16); }
};

/// Where a thread's chunk lies.
struct ChunkPlace {
  std::int64_t row;
  std::int64_t column;
  int count;  ///< Fewer than kChunkElements at the end of an odd row.
};

/// One thread for each chunk of `matrix`. The last block's spare ones get a row past its end.
__device__ __forceinline__ ChunkPlace own_position(const Matrix& matrix, std::int64_t row_chunks) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kPointwiseThreads + threadIdx.x;
  const std::int64_t row = index / row_chunks;
  const std::int64_t column = (index - row * row_chunks) * kChunkElements;
  return {row, column, static_cast<int>(smaller(matrix.columns - column, kChunkElements))};
}

template <typename Kernel, typename Operands>
cudaError_t launch_over(const Matrix& matrix, Kernel kernel, const Operands& operands,
                        cudaStream_t stream) {
  const std::int64_t row_chunks = ceil_div(matrix.columns, kChunkElements);
  const auto blocks = static_cast<unsigned>(ceil_div(matrix.rows * row_chunks, kPointwiseThreads));
  const cudaLaunchConfig_t launch{
      .gridDim = dim3(blocks), .blockDim = dim3(kPointwiseThreads), .stream = stream};
  return cudaLaunchKernelEx(&launch, kernel, operands, row_chunks);
}

__device__ __forceinline__ bool is_one_access(const void* first, const ChunkPlace& at) {
  return at.count == kChunkElements && reinterpret_cast<std::uintptr_t>(first) % sizeof(Chunk) == 0;
}

/// Zeros for an absent operand.
__device__ __forceinline__ Chunk load(const ConstMatrix& matrix, const ChunkPlace& at) {
  Chunk chunk;
  if (matrix.data == nullptr) return chunk;
  const auto* first = static_cast<const std::uint16_t*>(matrix.data) + at.row * matrix.row_stride +
                      at.column * matrix.column_stride;
  if (matrix.column_stride == 1 && is_one_access(first, at)) {
    const uint4 words = *reinterpret_cast<const uint4*>(first);
    return {{words.x, words.y, words.z, words.w}};
  }
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    if (i < at.count) chunk.set(i, first[i * matrix.column_stride]);
  }
  return chunk;
}

__device__ __forceinline__ Chunk load(const ConstVector& vector, const ChunkPlace& at) {
  return load(ConstMatrix{vector.data, 1, vector.size, 0, vector.stride}, at);
}

__device__ __forceinline__ void store(const Matrix& matrix, const ChunkPlace& at,
                                      const Chunk& chunk) {
  auto* first = static_cast<std::uint16_t*>(matrix.data) + at.row * matrix.row_stride + at.column;
  if (is_one_access(first, at)) {
    // A plain assignment is compiled to four stores.
    __stwb(reinterpret_cast<uint4*>(first),
           make_uint4(chunk.pairs[0], chunk.pairs[1], chunk.pairs[2], chunk.pairs[3]));
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    if (i < at.count) first[i] = chunk.get(i);
  }
}

template <DType kDType, Activation kActivation>
__global__ void __launch_bounds__(kPointwiseThreads)
    pointwise(Pointwise operands, std::int64_t row_chunks) {
  const ChunkPlace at = own_position(operands.out, row_chunks);
  if (at.row >= operands.out.rows) return;

  const Chunk value = load(operands.value, at);
  const Chunk gate = load(operands.gate, at);
  const Chunk bias = load(operands.bias, at);
  const Chunk gate_bias = load(operands.gate_bias, at);
  const bool gated = operands.gate.data != nullptr;
  Chunk result;
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    float linear = widen(kDType, value.get(i)) + widen(kDType, bias.get(i));
    float gating = widen(kDType, gate.get(i)) + widen(kDType, gate_bias.get(i));
    if (operands.clamp.is_needed) operands.clamp.apply(gating, linear);
    const float activated = activate<kActivation>(gated ? gating : linear);
    result.set(i, narrow(kDType, gated ? activated * linear : activated));
  }
  store(operands.out, at, result);
}

/// It moves up to 12 bytes for each element, which hides the run-time choice of activation.
template <DType kDType>
__global__ void __launch_bounds__(kPointwiseThreads)
    activation_gradient(ActivationGradient step, std::int64_t row_chunks) {
  const ChunkPlace at = own_position(step.up, row_chunks);
  if (at.row >= step.up.rows) return;

  const Chunk up = load(step.up, at);
  const Chunk gate = load(step.gate, at);
  const Chunk hidden = load(step.hidden, at);
  const bool gated = step.gate.data != nullptr;
  Chunk new_up;
  Chunk new_gate;
  Chunk new_hidden;
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    const GradientElement given{widen(kDType, up.get(i)), widen(kDType, gate.get(i)),
                                widen(kDType, hidden.get(i))};
    const GradientElement result = step_back(step.activation, gated, given);
    new_up.set(i, narrow(kDType, result.up));
    new_gate.set(i, narrow(kDType, result.gate));
    new_hidden.set(i, narrow(kDType, result.hidden));
  }
  store(step.up, at, new_up);
  if (gated) store(step.gate, at, new_gate);
  if (step.wants_hidden) store(step.hidden, at, new_hidden);
}

template <bool kQuantizes>
__global__ __launch_bounds__(kRowPassWarps *
                             32) void norm_kernel(DType dtype, const __grid_constant__ RowNorm norm,
                                                  int row_shift) {
  __shared__ float totals[kRowPassWarps];
  RowPass<AnyElement, kQuantizes>(AnyElement(dtype), norm, blockIdx.x << row_shift, row_shift,
                                  threadIdx.x / 32, threadIdx.x % 32)
      .run(totals);
}

__global__ __launch_bounds__(kAddNormWarps * 32) void add_norm_kernel(
    DType dtype, const __grid_constant__ StreamOperands operands) {
  __shared__ AddNormTotals totals;
  AddNormRow(AnyElement(dtype), operands, static_cast<int>(blockIdx.x),
             static_cast<int>(threadIdx.x))
      .run(totals, /*is_poisoned=*/false);
}

}  // namespace

cudaError_t launch_add_norm(DType dtype, const AddNorm& operands, cudaStream_t stream) {
  add_norm_kernel<<<static_cast<unsigned>(operands.input.rows), kAddNormWarps * 32, 0, stream>>>(
      dtype, describe_stream(operands));
  return cudaGetLastError();
}

cudaError_t launch_norm(DType dtype, const RowNorm& norm, cudaStream_t stream) {
  // With many rows, a warp for each keeps more loads in flight.
  const int row_shift = norm.source.rows > 1024 ? 3 : 0;
  const auto blocks = static_cast<unsigned>(ceil_div(norm.source.rows, 1 << row_shift));
  const auto kernel = norm.scales.data != nullptr ? norm_kernel<true> : norm_kernel<false>;
  kernel<<<blocks, kRowPassWarps * 32, 0, stream>>>(dtype, norm, row_shift);
  return cudaGetLastError();
}

cudaError_t launch_pointwise(DType dtype, Activation activation, const Pointwise& operands,
                             cudaStream_t stream) {
  const auto kernel = visit_activation(activation, [&](auto constant) {
    return dtype == DType::kBFloat16 ? pointwise<DType::kBFloat16, constant.value>
                                     : pointwise<DType::kFloat16, constant.value>;
  });
  return launch_over(operands.out, kernel, operands, stream);
}

cudaError_t launch_activation_gradient(const ActivationGradient& step, cudaStream_t stream) {
  const auto kernel = step.dtype == DType::kBFloat16 ? activation_gradient<DType::kBFloat16>
                                                     : activation_gradient<DType::kFloat16>;
  return launch_over(step.up, kernel, step, stream);
}

}  // namespace tilepipe::kernels
