#include "kernels/copy.hpp"

namespace tilepipe::kernels {
namespace {

constexpr int kSquare = 64;
constexpr int kThreadRows = 8;
constexpr std::int64_t kMostCopyBlocks = 1 << 16;

/// Moves squares through shared memory, so that each side is walked along its shorter stride.
template <typename Element>
__global__ void copy_kernel(const Copy copy) {
  __shared__ Element square[kSquare][kSquare + 4 / sizeof(Element)];
  const ConstMatrix& source = copy.source;
  const Matrix& target = copy.target;
  const auto* from = static_cast<const Element*>(source.data);
  auto* to = static_cast<Element*>(target.data);
  const std::int64_t across = ceil_div(target.columns, kSquare);
  const std::int64_t squares = across * ceil_div(target.rows, kSquare);

  for (std::int64_t index = blockIdx.x; index < squares; index += gridDim.x) {
    const auto visit = [&](const ConstMatrix& view, auto action) {
      const bool along_rows = view.column_stride <= view.row_stride;
#pragma unroll
      for (int step = 0; step < kSquare; step += kThreadRows) {
        const int row = along_rows ? step + threadIdx.y : threadIdx.x;
        const int column = along_rows ? threadIdx.x : step + threadIdx.y;
        const std::int64_t view_row = index / across * kSquare + row;
        const std::int64_t view_column = index % across * kSquare + column;
        if (view_row < view.rows && view_column < view.columns) {
          action(square[row][column],
                 view_row * view.row_stride + view_column * view.column_stride);
        }
      }
      __syncthreads();
    };
    visit(source, [&](Element& cell, std::int64_t at) { cell = from ? from[at] : 0; });
    visit(target, [&](Element& cell, std::int64_t at) { to[at] = cell; });
  }
}

__global__ void set_epoch_kernel(const SignalSlot slot, std::uint32_t epoch) {
  for (std::uint32_t i = threadIdx.x; i < slot.flag_capacity; i += blockDim.x) {
    slot.flags[i] = epoch;
  }
  if (threadIdx.x == 0) *slot.header = {std::uint64_t{epoch} << 32, epoch};
  __threadfence();  // The chain kernel draws as soon as this one has left.
}

}  // namespace

cudaError_t launch_copy(const Copy& copy, cudaStream_t stream) {
  const std::int64_t squares =
      ceil_div(copy.target.rows, kSquare) * ceil_div(copy.target.columns, kSquare);
  const auto kernel =
      copy.element_bytes == 1 ? copy_kernel<std::uint8_t> : copy_kernel<std::uint16_t>;
  kernel<<<smaller(squares, kMostCopyBlocks), dim3(kSquare, kThreadRows), 0, stream>>>(copy);
  return cudaGetLastError();
}

cudaError_t launch_set_epoch(const SignalSlot& slot, std::uint32_t epoch, cudaStream_t stream) {
  set_epoch_kernel<<<1, 256, 0, stream>>>(slot, epoch);
  return cudaGetLastError();
}

}  // namespace tilepipe::kernels
