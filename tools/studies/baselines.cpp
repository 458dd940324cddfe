#include "baselines.hpp"

#include <memory>

#include "backend/buffer.hpp"
#include "backend/cuda/cublaslt_gemm.hpp"
#include "backend/cuda/cublaslt_library.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::studies {
namespace {

/// One of cuBLASLt's descriptors, which lives as long as a copy of the result.
template <typename Opaque, typename... Parameters, typename... Arguments>
std::shared_ptr<Opaque> created(cublasStatus_t (*create)(Opaque**, Parameters...),
                                cublasStatus_t (*destroy)(Opaque*), Arguments... arguments) {
  Opaque* descriptor = nullptr;
  gpu::require(create(&descriptor, arguments...), "describing a product");
  return {descriptor, destroy};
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
  // cuBLAS is column-major, so it computes the transposes: c' = b' a'.
  const auto& library = gpu::cublaslt();
  const cublasOperation_t on_first = b.column_stride == 1 ? CUBLAS_OP_N : CUBLAS_OP_T;
  const auto operation =
      created(library.create_operation, library.destroy_operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  gpu::require(library.set_operation(operation.get(), CUBLASLT_MATMUL_DESC_TRANSA, &on_first,
                                     sizeof(on_first)),
               "describing a product");
  const auto transposed_layout = [&](const ConstMatrix& matrix) {
    return created(library.create_layout, library.destroy_layout, data_type, matrix.columns,
                   matrix.rows, matrix.row_stride);
  };
  const auto first = transposed_layout(on_first == CUBLAS_OP_N ? b : b.transposed());
  const auto second = transposed_layout(a);
  const auto result = transposed_layout(c);
  const auto preference = created(library.create_preference, library.destroy_preference);
  gpu::require(library.set_preference(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                      &gpu::kGemmWorkspaceBytes, sizeof(gpu::kGemmWorkspaceBytes)),
               "describing a workspace");

  cublasLtHandle_t handle = gpu::cublaslt_handle(lab.settings.device.gpu);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  gpu::require(library.heuristic(handle, operation.get(), first.get(), second.get(), result.get(),
                                 result.get(), preference.get(), 1, &best, &found),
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
