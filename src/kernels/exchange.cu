#include <initializer_list>

#include "core/activation.hpp"
#include "core/number_format.hpp"
#include "kernels/common/element.cuh"
#include "kernels/exchange.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kWarp = 32;
constexpr int kSumThreads = 256;
constexpr int kSumBlocksPerSm = 2;
constexpr int kLaneColumns = 16 / kElementBytes;
constexpr int kExitThreads = 512;

/// By a block's first warp, a lane for each peer. Only one block of a grid speaks for the rank.
__device__ __forceinline__ void pass_barrier(const RankBarrier& barrier, bool speaks) {
  const int lane = static_cast<int>(threadIdx.x);
  const bool may_signal = __any_sync(~0U, speaks && lane == 0 && open_barrier(barrier));
  __syncwarp();
  if (may_signal && lane < kMaxDevices) signal_peer(barrier, lane);
  __syncwarp();
  if (lane < kMaxDevices) await_peer(barrier, lane);
  __syncwarp();
  if (speaks && lane == 0) spread_failure(barrier);
}

__global__ void entry_kernel(const __grid_constant__ Entry entry) {
#if __CUDA_ARCH__ >= 900
  // The chain kernel reads the epoch only once this one has ended, and can set itself up meanwhile.
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  if (threadIdx.x == 0) advance_epoch(entry);
  if (entry.barrier.own == nullptr) return;
  if (threadIdx.x == 0) {
    begin_call(entry.barrier, take_stamp(entry.stamp, [](DType dtype, std::uint16_t bits) {
                 return widen(dtype, bits);
               }));
  }
  pass_barrier(entry.barrier, /*speaks=*/true);
}

__global__ void barrier_kernel(const __grid_constant__ RankBarrier barrier) {
  pass_barrier(barrier, /*speaks=*/true);
}

/// One block, so that the output is spoilt as a whole or not at all.
__global__ void __launch_bounds__(kExitThreads) exit_kernel(const __grid_constant__ Exit exit) {
  if (threadIdx.x < kWarp) pass_barrier(exit.barrier, /*speaks=*/true);
  const std::uint32_t code = threadIdx.x == 0 ? end_call(exit.barrier, exit.has_voted) : 0;
  if (code != 0) {
    const RankFailure failure = decode_failure(code);
    record_absence(*exit.miss_record, failure.what, failure.rank, failure.culprit);
  }
  if (__syncthreads_or(code != 0) == 0) return;
  const Matrix& out = exit.out;
  for (std::int64_t row = threadIdx.x / kWarp; row < out.rows; row += kExitThreads / kWarp) {
    auto* first = static_cast<std::uint16_t*>(out.data) + row * out.row_stride;
    for (std::int64_t column = threadIdx.x % kWarp; column < out.columns; column += kWarp) {
      first[column * out.column_stride] = kNanBits;
    }
  }
}

__device__ __forceinline__ const std::uint16_t* element(const ConstMatrix& matrix, std::int64_t row,
                                                        std::int64_t column) {
  return static_cast<const std::uint16_t*>(matrix.data) + row * matrix.row_stride + column;
}

__device__ __forceinline__ std::uint16_t* element(const Matrix& matrix, std::int64_t row,
                                                  std::int64_t column) {
  return static_cast<std::uint16_t*>(matrix.data) + row * matrix.row_stride + column;
}

/// 16 bytes of each of kRows rows. Every load is issued before the first is used.
template <DType kDType, int kAddends, int kRows>
__device__ __forceinline__ void sum_chunks(const Sum& sum, std::int64_t first_row, int rows,
                                           std::int64_t column, float start) {
  uint4 loaded[kRows][kAddends] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const unsigned mask = row < rows ? mask_of(sum.addend_masks, first_row + row) : 0;
#pragma unroll
    for (int i = 0; i < kAddends; ++i) {
      if ((mask >> i & 1) == 0 || i >= sum.addend_count) continue;
      loaded[row][i] =
          __ldcg(reinterpret_cast<const uint4*>(element(sum.addends[i], first_row + row, column)));
    }
  }
  uint4 bias = {};
  if (sum.bias != nullptr) bias = static_cast<const uint4*>(sum.bias)[column / kLaneColumns];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= rows) break;
    float values[kLaneColumns];
#pragma unroll
    for (float& value : values) value = start;
#pragma unroll
    for (int i = 0; i < kAddends; ++i) {
      if (i < sum.addend_count) add_piece(FixedElement<kDType>{}, values, loaded[row][i]);
    }
    if (sum.bias != nullptr) add_piece(FixedElement<kDType>{}, values, bias);
    if (sum.activation != Activation::kIdentity) {
#pragma unroll
      for (float& value : values) value = activate(sum.activation, value);
    }
    const uint4 result = pack_piece(FixedElement<kDType>{}, values);
    const unsigned mask = mask_of(sum.target_masks, first_row + row);
#pragma unroll 1
    for (int i = 0; i < sum.target_count; ++i) {
      if ((mask >> i & 1) == 0) continue;
      __stwb(reinterpret_cast<uint4*>(element(sum.targets[i], first_row + row, column)), result);
    }
  }
}

/// For the end of a row that is not a whole 16 bytes.
__device__ __forceinline__ void sum_element(const Sum& sum, std::int64_t row, std::int64_t column,
                                            float value) {
#pragma unroll 1
  for (int i = 0; i < sum.addend_count; ++i) {
    const bool takes_part = (mask_of(sum.addend_masks, row) >> i & 1) != 0;
    value += takes_part ? widen(sum.dtype, __ldcg(element(sum.addends[i], row, column))) : 0;
  }
  const auto* bias = static_cast<const std::uint16_t*>(sum.bias);
  if (bias != nullptr) value += widen(sum.dtype, bias[column]);
  const std::uint16_t result = narrow(sum.dtype, activate(sum.activation, value));
#pragma unroll 1
  for (int i = 0; i < sum.target_count; ++i) {
    if ((mask_of(sum.target_masks, row) >> i & 1) != 0)
      *element(sum.targets[i], row, column) = result;
  }
}

/// A warp takes patches of kRows rows by 512 bytes, `across` of which cover a row.
template <DType kDType, int kAddends, int kRows>
__global__ void __launch_bounds__(kSumThreads, kSumBlocksPerSm)
    sum_kernel(const __grid_constant__ Sum sum, const __grid_constant__ RankBarrier barrier,
               const Divisor across, const int patches) {
  if (barrier.own != nullptr && threadIdx.x < kWarp) pass_barrier(barrier, blockIdx.x == 0);
  const bool is_abandoned = __syncthreads_or(threadIdx.x == 0 && sum.header != nullptr &&
                                             observe(sum.header->abandoned) == sum.header->epoch);
  // Only the negative zero leaves every addend as it is.
  const float start = is_abandoned ? widen(kDType, kNanBits) : -0.0F;

  constexpr int kWarps = kSumThreads / kWarp;
  const Matrix& shape = sum.targets[0];
  for (int patch = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarp); patch < patches;
       patch += static_cast<int>(gridDim.x) * kWarps) {
    const int down = patch / across;
    const std::int64_t row = std::int64_t{down} * kRows;
    const int rows = static_cast<int>(smaller(shape.rows - row, kRows));
    const std::int64_t column =
        (std::int64_t{patch - down * across.value} * kWarp + threadIdx.x % kWarp) * kLaneColumns;
    if (column + kLaneColumns <= shape.columns) {
      sum_chunks<kDType, kAddends, kRows>(sum, row, rows, column, start);
      continue;
    }
#pragma unroll 1
    for (std::int64_t last = column; last < shape.columns; ++last) {
#pragma unroll 1
      for (int i = 0; i < rows; ++i) sum_element(sum, row + i, last, start);
    }
  }
}

struct SumKernel {
  void (*function)(Sum, RankBarrier, Divisor, int);
  int rows;
};

/// Each keeps eight loads or more in flight for a thread, which is 64 KiB for an SM.
template <DType kDType>
SumKernel sum_kernel_for(int addends) {
  if (addends <= 3) return {sum_kernel<kDType, 3, 4>, 4};
  if (addends <= 5) return {sum_kernel<kDType, 5, 2>, 2};
  return {sum_kernel<kDType, Sum::kMaxAddends, 1>, 1};
}

SumKernel sum_kernel_for(DType dtype, int addends) {
  return dtype == DType::kBFloat16 ? sum_kernel_for<DType::kBFloat16>(addends)
                                   : sum_kernel_for<DType::kFloat16>(addends);
}

__global__ void share_choices_kernel(const __grid_constant__ SharedChoices choices) {
  const auto slot = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (slot < choices.slots())
    choices.share(slot, [&](std::uint16_t bits) { return widen(choices.dtype, bits); });
}

__global__ void fill_words_kernel(std::uint32_t* words, std::size_t count, std::uint32_t value) {
  const std::size_t step = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step)
    words[i] = value;
}

__global__ void sleep_kernel(int duration_ns) {
  const std::uint64_t start_ns = now_ns();
  while (static_cast<std::int64_t>(now_ns() - start_ns) < duration_ns) __nanosleep(200);
}

template <typename Function, typename... Arguments>
cudaError_t launch_on(cudaStream_t stream, int blocks, int threads, Function kernel,
                      const Arguments&... arguments) {
  const cudaLaunchConfig_t config{
      .gridDim = dim3(blocks), .blockDim = dim3(threads), .stream = stream};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace

cudaError_t launch_entry(const Entry& entry, cudaStream_t stream) {
  return launch_on(stream, 1, kWarp, entry_kernel, entry);
}

cudaError_t launch_barrier(const RankBarrier& barrier, cudaStream_t stream) {
  return launch_on(stream, 1, kWarp, barrier_kernel, barrier);
}

cudaError_t launch_exit(const Exit& exit, cudaStream_t stream) {
  return launch_on(stream, 1, kExitThreads, exit_kernel, exit);
}

cudaError_t launch_sum(const Sum& sum, const RankBarrier& barrier, int sms, cudaStream_t stream) {
  const SumKernel kernel = sum_kernel_for(sum.dtype, sum.addend_count);
  const auto across = static_cast<int>(ceil_div(sum.targets[0].columns, kWarp * kLaneColumns));
  // Passing 2^31 would take a matrix of 256 GB.
  const auto patches = static_cast<int>(across * ceil_div(sum.targets[0].rows, kernel.rows));
  // All blocks fit at once, so that the one which speaks never queues behind those that wait.
  const int blocks = smaller(ceil_div(patches, kSumThreads / kWarp), sms * kSumBlocksPerSm);
  return launch_on(stream, blocks, kSumThreads, kernel.function, sum, barrier, Divisor{across},
                   patches);
}

cudaError_t launch_sharing(const SharedChoices& choices, cudaStream_t stream) {
  return launch_on(stream, ceil_div(choices.slots(), kSumThreads), kSumThreads,
                   share_choices_kernel, choices);
}

cudaError_t launch_fill_words(std::uint32_t* words, std::size_t count, std::uint32_t value,
                              cudaStream_t stream) {
  const auto blocks = static_cast<int>(smaller(ceil_div(count, kSumThreads), 1024));
  return launch_on(stream, blocks, kSumThreads, fill_words_kernel, words, count, value);
}

cudaError_t launch_sleep(int duration_ns, cudaStream_t stream) {
  return launch_on(stream, 1, 1, sleep_kernel, duration_ns);
}

cudaError_t load_exchange_kernels() {
  cudaError_t status = cudaSuccess;
  const auto load = [&](auto kernel) {
    cudaFuncAttributes attributes{};
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
  };
  load(entry_kernel);
  load(barrier_kernel);
  load(exit_kernel);
  load(share_choices_kernel);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (int addends = 1; addends <= Sum::kMaxAddends; ++addends) {
      load(sum_kernel_for(dtype, addends).function);
    }
  }
  return status;
}

}  // namespace tilepipe::kernels
