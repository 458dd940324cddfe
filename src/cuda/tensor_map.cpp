#include "cuda/tensor_map.hpp"

#include <cudaTypedefs.h>
#include <fmt/format.h>

#include <array>

#include "cuda/runtime.hpp"
#include "plan/plan.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {
namespace {

/// Looked up rather than linked, so that the library loads on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  require(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
  if (function == nullptr) throw DeviceError("tilepipe: the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const ConstMatrix& matrix, int box_rows, int box_columns) {
  static const auto encode = find_encoder();
  const std::array sizes{static_cast<cuuint64_t>(matrix.columns),
                         static_cast<cuuint64_t>(matrix.rows)};
  const auto row_bytes = static_cast<cuuint64_t>(matrix.row_stride * kElementBytes);
  const std::array box{static_cast<cuuint32_t>(box_columns), static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), const_cast<void*>(matrix.data),
             sizes.data(), &row_bytes, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_columns == kBlockK ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(fmt::format(
        "tilepipe: the driver refused a tensor map for [{}, {}] with row stride {} at {} (error "
        "{})",
        matrix.rows, matrix.columns, matrix.row_stride, matrix.data, static_cast<int>(status)));
  }
  return map;
}

}  // namespace tilepipe::gpu
