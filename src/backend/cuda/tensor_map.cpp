#include "backend/cuda/tensor_map.hpp"

#include <fmt/format.h>

#include <array>
#include <tuple>
#include <vector>

#include "backend/cuda/driver.hpp"
#include "backend/cuda/runtime.hpp"
#include "plan/plan.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {
namespace {

/// Dimensions are listed innermost first, and the first one's stride is implied.
template <std::size_t kRank>
CUtensorMap ask_driver(const ConstMatrix& matrix, std::int64_t element_bytes,
                       const std::array<std::int64_t, kRank>& sizes,
                       const std::array<std::int64_t, kRank - 1>& stride_bytes,
                       const std::array<int, kRank>& box, Fetch fetch) {
  const auto encoder = TILEPIPE_DRIVER(cuTensorMapEncodeTiled, 12000);
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map;
  const auto try_encoding = [&] {
    return encoder(
        &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
        kRank, const_cast<void*>(matrix.data), reinterpret_cast<const cuuint64_t*>(sizes.data()),
        reinterpret_cast<const cuuint64_t*>(stride_bytes.data()),
        reinterpret_cast<const cuuint32_t*>(box.data()), steps.data(),
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        box[0] * element_bytes == kBlockRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B
        : fetch == Fetch::kHalfBoxes             ? CU_TENSOR_MAP_SWIZZLE_64B
                                                 : CU_TENSOR_MAP_SWIZZLE_NONE,
        fetch == Fetch::kTwoBoxes ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                  : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = try_encoding();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread has no context until the runtime needs one.
    int device = 0;
    require(cudaGetDevice(&device), "asking for the current GPU");
    require(cudaSetDevice(device), "making the GPU current");
    status = try_encoding();
  }
  if (status != CUDA_SUCCESS) {
    throw DeviceError(fmt::format(
        "tilepipe: the driver refused a tensor map for [{}, {}] with row stride {} at {} (error "
        "{})",
        matrix.rows, matrix.columns, matrix.row_stride, matrix.data, static_cast<int>(status)));
  }
  return map;
}

/// The driver takes a lock for each map, and eager calls ask for the same few again and again.
template <std::size_t kRank>
CUtensorMap encode(const ConstMatrix& matrix, std::int64_t element_bytes,
                   const std::array<std::int64_t, kRank>& sizes,
                   const std::array<std::int64_t, kRank - 1>& stride_bytes,
                   const std::array<int, kRank>& box, Fetch fetch = Fetch::kOneBox) {
  constexpr int kPlaceBits = 9;
  const auto key = std::tuple(matrix.data, element_bytes, sizes, stride_bytes, box, fetch);
  thread_local std::vector<std::pair<std::remove_const_t<decltype(key)>, CUtensorMap>> recent(
      1 << kPlaceBits);
  const std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(matrix.data) + box[0] + 256 * box[1];
  auto& [known, map] = recent[mixed * 0x9E3779B97F4A7C15 >> (64 - kPlaceBits)];
  if (known != key) {
    map = ask_driver(matrix, element_bytes, sizes, stride_bytes, box, fetch);
    known = key;
  }
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const ConstMatrix& matrix, int box_rows, int box_columns,
                            std::int64_t element_bytes, Fetch fetch) {
  return encode<2>(matrix, element_bytes, {matrix.columns, matrix.rows},
                   {matrix.row_stride * element_bytes}, {box_columns, box_rows}, fetch);
}

CUtensorMap make_stacked_map(const ConstMatrix& first, int count, std::int64_t stride, int box_rows,
                             int box_columns, std::int64_t element_bytes, Fetch fetch) {
  const std::int64_t row_bytes = first.row_stride * element_bytes;
  return encode<3>(first, element_bytes, {first.columns, first.rows, count},
                   {row_bytes, count > 1 ? stride * element_bytes : row_bytes},
                   {box_columns, box_rows, 1}, fetch);
}

CUtensorMap make_interleaved_map(const ConstMatrix& lower, const ConstMatrix& higher,
                                 int box_rows) {
  const std::int64_t row_bytes = lower.row_stride * kElementBytes;
  const std::int64_t distance =
      reinterpret_cast<std::intptr_t>(higher.data) - reinterpret_cast<std::intptr_t>(lower.data);
  return encode<4>(lower, kElementBytes, {lower.columns, 8, 2, lower.rows / 8},
                   {row_bytes, distance, 8 * row_bytes}, {kBlockK, 8, 2, box_rows / 8});
}

}  // namespace tilepipe::gpu
