#include "baselines.hpp"

#include <memory>

#include "cuda/cublaslt_gemm.hpp"
#include "cuda/cublaslt_library.hpp"
#include "cuda/memory.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::studies {
namespace {

/// cuBLAS is column-major, so it sees the transpose of a row-major matrix.
auto transposed_layout(cudaDataType type, const ConstMatrix& matrix) {
  cublasLtMatrixLayout_t layout = nullptr;
  gpu::require(
      gpu::cublaslt().create_layout(&layout, type, matrix.columns, matrix.rows, matrix.row_stride),
      "describing a matrix");
  return std::shared_ptr<cublasLtMatrixLayoutOpaque_t>(layout, gpu::cublaslt().destroy_layout);
}

auto product_operation(cublasOperation_t on_first) {
  cublasLtMatmulDesc_t created = nullptr;
  gpu::require(gpu::cublaslt().create_operation(&created, CUBLAS_COMPUTE_32F, CUDA_R_32F),
               "describing a product");
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation(created, gpu::cublaslt().destroy_operation);
  gpu::require(gpu::cublaslt().set_operation(created, CUBLASLT_MATMUL_DESC_TRANSA, &on_first,
                                             sizeof(on_first)),
               "describing a product");
  return operation;
}

auto workspace_preference() {
  cublasLtMatmulPreference_t created = nullptr;
  gpu::require(gpu::cublaslt().create_preference(&created), "describing a workspace");
  std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> preference(created,
                                                               gpu::cublaslt().destroy_preference);
  gpu::require(
      gpu::cublaslt().set_preference(created, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                     &gpu::kGemmWorkspaceBytes, sizeof(gpu::kGemmWorkspaceBytes)),
      "describing a workspace");
  return preference;
}

/// Gives `call` an execution with a poisoned workspace of its own.
Launch with_workspace(const Execution& execution, std::size_t bytes,
                      const std::function<void(const Execution&)>& call) {
  Buffer workspace(execution.device, bytes);
  workspace.fill(0xFF);
  return [=](cudaStream_t stream) {
    call({execution.device, stream, {workspace.data(), workspace.bytes()}, execution.options});
  };
}

}  // namespace

Launch cublas_product(const Lab& lab, WideType type, const ConstMatrix& a, const ConstMatrix& b,
                      const Matrix& c) {
  const cudaDataType data_type = type == WideType::kFloat32    ? CUDA_R_32F
                                 : type == WideType::kBFloat16 ? CUDA_R_16BF
                                                               : CUDA_R_16F;
  // It computes the transposes: c' = b' a'.
  const bool is_row_major = b.column_stride == 1;
  const auto operation = product_operation(is_row_major ? CUBLAS_OP_N : CUBLAS_OP_T);
  const auto first = transposed_layout(data_type, is_row_major ? b : b.transposed());
  const auto second = transposed_layout(data_type, a);
  const auto result = transposed_layout(data_type, c);

  cublasLtHandle_t handle = gpu::cublaslt_handle(lab.settings.device.gpu);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  gpu::require(
      gpu::cublaslt().heuristic(handle, operation.get(), first.get(), second.get(), result.get(),
                                result.get(), workspace_preference().get(), 1, &best, &found),
      "choosing a kernel");
  if (found == 0) throw DeviceError("cuBLASLt has no kernel for a study's product");

  const Buffer workspace(lab.settings.device, gpu::kGemmWorkspaceBytes);
  return [=](cudaStream_t stream) {
    const float one = 1;
    const float zero = 0;
    gpu::require(
        gpu::cublaslt().matmul(handle, operation.get(), &one, b.data, first.get(), a.data,
                               second.get(), &zero, c.data, result.get(), c.data, result.get(),
                               &best.algo, workspace.data(), workspace.bytes(), stream),
        "multiplying");
  };
}

Launch library_product(const Lab& lab, const ConstMatrix& a, const ConstMatrix& b, const Matrix& c,
                       const std::optional<ConstScales>& scales) {
  // The arguments point into the function, so each copy of it makes its own.
  const auto arguments = [a, weight = b.transposed(), c, scales] {
    return ChainArguments{.x = a, .weights = {&weight, 1}, .out = c, .scales = {&scales, 1}};
  };
  return with_workspace(lab.execution(), workspace_size(arguments(), lab.execution()),
                        [arguments](const Execution& given) { chain(arguments(), given); });
}

Launch library_mlp(const Lab& lab, const MlpArguments& arguments, bool pipelined) {
  Execution execution = lab.execution();
  execution.options.pipelined = pipelined;
  return with_workspace(execution, workspace_size(arguments, execution),
                        [arguments](const Execution& given) { mlp(arguments, given); });
}

}  // namespace tilepipe::studies
