#include "core/activation.hpp"
#include "core/arithmetic.hpp"
#include "core/fp8.hpp"
#include "core/view.hpp"
#include "kernels/common/add_norm.cuh"
#include "kernels/common/element.cuh"
#include "kernels/common/row_pass.cuh"
#include "kernels/pointwise.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kPointwiseThreads = 128;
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

/// One thread for each chunk of `matrix`, and whole blocks for each row. A spare thread's count is
/// not positive.
__device__ __forceinline__ ChunkPlace own_position(const Matrix& matrix, Divisor row_blocks) {
  const int row = static_cast<int>(blockIdx.x) / row_blocks;
  const std::int64_t block = blockIdx.x - row * row_blocks.value;
  const std::int64_t column = (block * kPointwiseThreads + threadIdx.x) * kChunkElements;
  return {row, column, static_cast<int>(smaller(matrix.columns - column, kChunkElements))};
}

template <typename Kernel, typename Operands>
cudaError_t launch_over(const Matrix& matrix, Kernel kernel, const Operands& operands,
                        const SmallLaunch& launch) {
  const int row_blocks =
      static_cast<int>(ceil_div(matrix.columns, kPointwiseThreads * kChunkElements));
  return launch(kernel, matrix.rows * row_blocks, kPointwiseThreads, operands, Divisor{row_blocks});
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
    pointwise(Pointwise operands, Divisor row_blocks) {
  const ChunkPlace at = own_position(operands.out, row_blocks);
  ptx::wait_and_admit_next_kernel();
  if (at.count <= 0) return;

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

/// The same for the usual gate: whole, aligned chunks, and neither biases nor a clamp. With so
/// little code it starts a microsecond sooner.
template <DType kDType, Activation kActivation>
__global__ void __launch_bounds__(kPointwiseThreads)
    plain_gate(Pointwise operands, Divisor row_blocks) {
  const ChunkPlace at = own_position(operands.out, row_blocks);
  const auto piece = [&](const ConstMatrix& matrix) {
    return static_cast<const uint4*>(matrix.data) +
           (at.row * matrix.row_stride + at.column) / kChunkElements;
  };
  const uint4* sources[] = {piece(operands.gate), piece(operands.value)};
  auto* target = const_cast<uint4*>(piece(operands.out));
  ptx::wait_and_admit_next_kernel();
  if (at.count <= 0) return;
  const uint4 gate = __ldcg(sources[0]);
  const uint4 value = __ldcg(sources[1]);
  const auto of = [](std::uint32_t gates, std::uint32_t values) {
    using Element = FixedElement<kDType>;
    const float2 gating = Element::unpack(gates);
    const float2 linear = Element::unpack(values);
    return Element::pack(activate<kActivation>(gating.x) * linear.x,
                         activate<kActivation>(gating.y) * linear.y);
  };
  __stcg(target,
         {of(gate.x, value.x), of(gate.y, value.y), of(gate.z, value.z), of(gate.w, value.w)});
}

/// The same without a gate, for an aligned bias or none. A thread takes two rows, since one load
/// for each would not keep DRAM busy.
template <DType kDType, Activation kActivation>
__global__ void __launch_bounds__(kPointwiseThreads)
    plain_activation(Pointwise operands, Divisor row_blocks) {
  const ChunkPlace at = own_position(operands.out, row_blocks);
  const auto piece = [&](const ConstMatrix& matrix, int i) {
    return static_cast<const uint4*>(matrix.data) +
           ((2 * at.row + i) * matrix.row_stride + at.column) / kChunkElements;
  };
  const bool has_second = 2 * at.row + 1 < operands.out.rows;
  ptx::wait_and_admit_next_kernel();
  if (at.count <= 0) return;
  const uint4 values[] = {__ldcg(piece(operands.value, 0)),
                          __ldcg(piece(operands.value, has_second ? 1 : 0))};
  const uint4 bias =
      operands.bias.data != nullptr ? __ldca(piece({.data = operands.bias.data}, 0)) : uint4{};
  const auto of = [](std::uint32_t sums, std::uint32_t biases) {
    using Element = FixedElement<kDType>;
    const float2 first = Element::unpack(sums);
    const float2 second = Element::unpack(biases);
    return Element::pack(activate<kActivation>(first.x + second.x),
                         activate<kActivation>(first.y + second.y));
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint4& sums = values[i];
    if (i > 0 && !has_second) break;
    __stcg(const_cast<uint4*>(piece(operands.out, i)),
           {of(sums.x, bias.x), of(sums.y, bias.y), of(sums.z, bias.z), of(sums.w, bias.w)});
  }
}

__global__ void __launch_bounds__(kPointwiseThreads)
    scale_rows(const __grid_constant__ ScaledRows rows, Divisor row_blocks) {
  const ChunkPlace at = own_position(rows.out, row_blocks);
  ptx::wait_and_admit_next_kernel();
  if (rows.ones != nullptr && at.column == 0) rows.ones[at.row] = 1;
  if (at.count <= 0) return;
  const auto wide = [&](std::uint16_t bits) { return widen(rows.dtype, bits); };
  const bool is_fp8 = rows.scales.data != nullptr;
  const Chunk given = is_fp8 ? Chunk{} : load(rows.x, at);
  const auto* bytes = static_cast<const std::uint8_t*>(rows.x.data) + at.row * rows.x.row_stride;
  std::uint8_t codes[kChunkElements] = {};
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    if (is_fp8 && i < at.count) codes[i] = bytes[(at.column + i) * rows.x.column_stride];
  }
  const float factor = rows.factor(static_cast<int>(at.row), at.column, wide);
  Chunk result;
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    const float value = is_fp8 ? fp8::decode(Fp8Format::kE4M3, codes[i]) : wide(given.get(i));
    result.set(i, narrow(rows.dtype, factor * value));
  }
  store(rows.out, at, result);
}

/// It moves up to 12 bytes for each element, which hides the run-time choice of activation.
template <DType kDType>
__global__ void __launch_bounds__(kPointwiseThreads)
    activation_gradient(ActivationGradient step, Divisor row_blocks) {
  const ChunkPlace at = own_position(step.up, row_blocks);
  ptx::wait_and_admit_next_kernel();
  if (at.count <= 0) return;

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

/// For each thread. Its time is mostly that of fetching and running its code.
constexpr int kNormPieces = 2;

template <bool kQuantizes>
__global__ __launch_bounds__(kRowPassWarps *
                             32) void norm_kernel(DType dtype, const __grid_constant__ RowNorm norm,
                                                  int row_shift) {
  __shared__ float totals[kRowPassWarps];
  ptx::wait_and_admit_next_kernel();
  RowPass<AnyElement, kQuantizes, kNormPieces>(AnyElement(dtype), norm, blockIdx.x << row_shift,
                                               row_shift, threadIdx.x / 32, threadIdx.x % 32)
      .run(totals);
}

__global__ __launch_bounds__(kAddNormWarps * 32) void add_norm_kernel(
    DType dtype, const __grid_constant__ StreamOperands operands) {
  __shared__ AddNormTotals totals;
  ptx::wait_and_admit_next_kernel();
  AddNormRow(AnyElement(dtype), operands, static_cast<int>(blockIdx.x),
             static_cast<int>(threadIdx.x))
      .run(totals, /*is_poisoned=*/false);
}

}  // namespace

cudaError_t launch_add_norm(DType dtype, const AddNorm& operands, const SmallLaunch& launch) {
  return launch(add_norm_kernel, operands.input.rows, kAddNormWarps * 32, dtype,
                describe_stream(operands));
}

cudaError_t launch_norm(DType dtype, const RowNorm& norm, const SmallLaunch& launch) {
  int row_shift = 0;
  for (int warps = kRowPassWarps / 2;
       warps > 0 && warps * 32 * kNormPieces * kPieceValues >= norm.source.columns; warps /= 2) {
    ++row_shift;
  }
  const auto blocks = static_cast<unsigned>(ceil_div(norm.source.rows, 1 << row_shift));
  const auto kernel = norm.scales.data != nullptr ? norm_kernel<true> : norm_kernel<false>;
  return launch(kernel, blocks, kRowPassWarps * 32, dtype, norm, row_shift);
}

cudaError_t launch_pointwise(DType dtype, Activation activation, const Pointwise& operands,
                             const SmallLaunch& launch) {
  const auto& [value, gate, bias, gate_bias, out, clamp] = operands;
  const bool is_aligned =
      out.columns % kChunkElements == 0 && has_aligned_rows(value) && has_aligned_rows(out);
  const bool is_plain_gate = is_aligned && gate.data != nullptr && has_aligned_rows(gate) &&
                             bias.data == nullptr && gate_bias.data == nullptr && !clamp.is_needed;
  const bool is_plain =
      is_aligned && gate.data == nullptr &&
      (bias.data == nullptr || has_aligned_rows({bias.data, 1, bias.size, bias.size, bias.stride}));
  const auto kernel = visit_activation(activation, [&](auto constant) {
    const auto choose = [&]<DType kDType>() {
      constexpr Activation kActivation = decltype(constant)::value;
      return is_plain_gate ? plain_gate<kDType, kActivation>
             : is_plain    ? plain_activation<kDType, kActivation>
                           : pointwise<kDType, kActivation>;
    };
    return dtype == DType::kBFloat16 ? choose.template operator()<DType::kBFloat16>()
                                     : choose.template operator()<DType::kFloat16>();
  });
  Matrix grid = out;
  if (is_plain) grid.rows = ceil_div(out.rows, 2);
  return launch_over(grid, kernel, operands, launch);
}

cudaError_t launch_scaling(const ScaledRows& rows, const SmallLaunch& launch) {
  Matrix grid = rows.out;
  grid.columns = std::max<std::int64_t>(grid.columns, 1);  // A row of no width still gets its one.
  return launch_over(grid, scale_rows, rows, launch);
}

cudaError_t launch_activation_gradient(const ActivationGradient& step, const SmallLaunch& launch) {
  const auto kernel = step.dtype == DType::kBFloat16 ? activation_gradient<DType::kBFloat16>
                                                     : activation_gradient<DType::kFloat16>;
  return launch_over(step.up, kernel, step, launch);
}

}  // namespace tilepipe::kernels
