#include "host_gpu.hpp"

#include <gtest/gtest.h>

#include <cstdint>

#include "backend/cuda/cublaslt_library.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/small_launch.hpp"
#include "backend/gpus.hpp"
#include "core/activation.hpp"
#include "core/number_format.hpp"
#include "core/view.hpp"
#include "kernels/pointwise.hpp"

namespace tilepipe {
namespace {

constexpr int kKnownKernels = 3;

float element(DType dtype, const ConstMatrix& view, std::int64_t row, std::int64_t column) {
  if (view.data == nullptr) return 0;
  const auto* values = static_cast<const std::uint16_t*>(view.data);
  return to_float(dtype, values[row * view.row_stride + column * view.column_stride]);
}

template <typename Value, typename Getter, typename Descriptor, typename Name>
Value attribute(Getter get, Descriptor descriptor, Name name) {
  Value value{};
  EXPECT_EQ(get(descriptor, name, &value, sizeof(value), nullptr), CUBLAS_STATUS_SUCCESS);
  return value;
}

template <typename Value>
Value attribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name) {
  return attribute<Value>(cublasLtMatmulDescGetAttribute, operation, name);
}

ConstMatrix view_of(const void* data, cublasLtMatrixLayout_t layout) {
  const auto get = [layout](cublasLtMatrixLayoutAttribute_t name) {
    return attribute<std::int64_t>(cublasLtMatrixLayoutGetAttribute, layout, name);
  };
  const ConstMatrix view{data, get(CUBLASLT_MATRIX_LAYOUT_ROWS), get(CUBLASLT_MATRIX_LAYOUT_COLS),
                         1, get(CUBLASLT_MATRIX_LAYOUT_LD)};
  EXPECT_TRUE(has_aligned_rows(view.transposed()));
  return view;
}

cublasStatus_t heuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t,
                         cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                         cublasLtMatmulPreference_t preference, int /*requested*/,
                         cublasLtMatmulHeuristicResult_t* results, int* count) {
  EXPECT_EQ(attribute<std::uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference,
                                     CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK),
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  const auto epilogue = attribute<cublasLtEpilogue_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
  if (epilogue != CUBLASLT_EPILOGUE_DEFAULT && !gpu::host_gpu().has_epilogues) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  for (*count = 0; *count < kKnownKernels; ++*count) results[*count].algo.data[0] = *count;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_algorithm(cublasLtMatmulAlgo_t* algorithm,
                             cublasLtMatmulAlgoConfigAttributes_t attribute, const void* value,
                             std::size_t bytes) {
  EXPECT_EQ(attribute, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
  EXPECT_EQ(bytes, sizeof(std::uint16_t));
  EXPECT_EQ(*static_cast<const std::uint16_t*>(value), CUBLASLT_CLUSTER_SHAPE_1x2x1);
  algorithm->data[0] += gpu::kInPairs;
  return CUBLAS_STATUS_SUCCESS;
}

/// The second kernel cannot run in pairs.
cublasStatus_t check_algorithm(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                               cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                               cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t* algorithm,
                               cublasLtMatmulHeuristicResult_t* /*verdict*/) {
  return algorithm->data[0] == gpu::kInPairs + 1 ? CUBLAS_STATUS_NOT_SUPPORTED
                                                 : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t matmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* /*alpha*/,
                      const void* a_data, cublasLtMatrixLayout_t a_layout, const void* b_data,
                      cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                      cublasLtMatrixLayout_t c_layout, void* d_data,
                      cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm,
                      void* workspace, std::size_t, cudaStream_t) {
  gpu::host_gpu().products.push_back(static_cast<int>(algorithm->data[0]));
  const DType dtype = attribute<cudaDataType_t>(cublasLtMatrixLayoutGetAttribute, d_layout,
                                                CUBLASLT_MATRIX_LAYOUT_TYPE) == CUDA_R_16BF
                          ? DType::kBFloat16
                          : DType::kFloat16;
  ConstMatrix a = view_of(a_data, a_layout);
  if (attribute<cublasOperation_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T) {
    a = a.transposed();
  }
  const ConstMatrix b = view_of(b_data, b_layout);
  const ConstMatrix c = view_of(c_data, c_layout);
  const ConstMatrix d = view_of(d_data, d_layout);
  const auto epilogue = attribute<std::uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
  const ConstMatrix bias{attribute<const void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER),
                         d.rows, 1};
  if (a.columns != b.rows || a.rows != d.rows || b.columns != d.columns || may_overlap(b, d) ||
      reinterpret_cast<std::uintptr_t>(bias.data) % 16 != 0 ||
      reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }

  for (std::int64_t i = 0; i < d.rows; ++i) {
    for (std::int64_t j = 0; j < d.columns; ++j) {
      float sum = *static_cast<const float*>(beta) == 0 ? 0 : element(dtype, c, i, j);
      for (std::int64_t k = 0; k < a.columns; ++k) {
        sum += element(dtype, a, i, k) * element(dtype, b, k, j);
      }
      if ((epilogue & CUBLASLT_EPILOGUE_BIAS) != 0) sum += element(dtype, bias, i, 0);
      if ((epilogue & CUBLASLT_EPILOGUE_GELU) != 0) sum = activate(Activation::kGeluTanh, sum);
      static_cast<std::uint16_t*>(d_data)[i + j * d.column_stride] = from_float(dtype, sum);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

kernels::SmallLaunch gpu::small_launch(const Execution& execution) {
  return {execution.stream, /*starts_early=*/false};
}

cudaError_t kernels::launch_pointwise(DType dtype, Activation activation, const Pointwise& operands,
                                      const SmallLaunch& /*launch*/) {
  ++gpu::host_gpu().pointwise_passes;
  const auto& [value, gate, bias, gate_bias, out, clamp] = operands;
  for (std::int64_t i = 0; i < out.rows; ++i) {
    for (std::int64_t j = 0; j < out.columns; ++j) {
      float linear = element(dtype, value, i, j) + element(dtype, as_row(bias), 0, j);
      float gating = element(dtype, gate, i, j) + element(dtype, as_row(gate_bias), 0, j);
      clamp.apply(gating, linear);
      static_cast<std::uint16_t*>(out.data)[i * out.row_stride + j] =
          from_float(dtype, gate.data != nullptr ? activate(activation, gating) * linear
                                                 : activate(activation, linear));
    }
  }
  return cudaSuccess;
}

namespace gpu {

HostGpu& host_gpu() {
  static HostGpu state;
  return state;
}

const CublasLt& cublaslt() {
  static const CublasLt functions{cublasLtGetStatusString,
                                  nullptr,
                                  cublasLtMatmulDescCreate,
                                  cublasLtMatmulDescSetAttribute,
                                  cublasLtMatmulDescDestroy,
                                  cublasLtMatrixLayoutCreate,
                                  cublasLtMatrixLayoutDestroy,
                                  cublasLtMatmulPreferenceCreate,
                                  cublasLtMatmulPreferenceSetAttribute,
                                  cublasLtMatmulPreferenceDestroy,
                                  heuristic,
                                  set_algorithm,
                                  check_algorithm,
                                  matmul};
  return functions;
}

cublasLtHandle_t cublaslt_handle(int /*ordinal*/) {
  return nullptr;
}

const Properties& properties(int /*ordinal*/) {
  static const Properties card{"host", 132, 90};
  return card;
}

void require(cublasStatus_t status, std::string_view action) {
  EXPECT_EQ(status, CUBLAS_STATUS_SUCCESS) << action;
}

void require(cudaError_t status, std::string_view action) {
  EXPECT_EQ(status, cudaSuccess) << action;
}

RelaxedCapture::RelaxedCapture() = default;
RelaxedCapture::~RelaxedCapture() {
  static_cast<void>(mode_);
}

}  // namespace gpu
}  // namespace tilepipe
