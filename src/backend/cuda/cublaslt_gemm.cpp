#include "backend/cuda/cublaslt_gemm.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backend/cuda/cublaslt_library.hpp"
#include "backend/cuda/cublaslt_route.hpp"
#include "backend/gpus.hpp"
#include "core/arithmetic.hpp"
#include "core/view.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {
namespace {

/// A server meets a new token count with most requests, so the remembered answers are bounded.
constexpr std::size_t kMaxRememberedProblems = 4096;

template <class Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

/// A matrix as cuBLASLt sees it: column-major, so a row-major view appears transposed.
struct Layout {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading_stride;

  friend auto operator<=>(const Layout&, const Layout&) = default;
};

/// All that the heuristic's answer depends on. cuBLASLt computes out^T = weight * x^T.
struct Problem {
  int gpu;
  std::int32_t sm_target;
  cudaDataType_t type;
  cublasLtEpilogue_t epilogue;
  cublasOperation_t weight_operation;
  Layout weight;
  Layout x;
  Layout residual;
  Layout out;

  friend auto operator<=>(const Problem&, const Problem&) = default;
};

Layout layout_of_row_major(const ConstMatrix& matrix) {
  // A single row's stride means nothing, but cuBLASLt limits it and compares those of aliases.
  const std::int64_t stride = matrix.rows == 1 ? round_up(matrix.columns, 8) : matrix.row_stride;
  return {matrix.columns, matrix.rows, stride};
}

cublasLtEpilogue_t epilogue_of(const Gemm& gemm) {
  if (gemm.bias == nullptr)
    return gemm.gelu_tanh ? CUBLASLT_EPILOGUE_GELU : CUBLASLT_EPILOGUE_DEFAULT;
  return gemm.gelu_tanh ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_BIAS;
}

Problem problem_of(const Gemm& gemm, const Execution& execution) {
  const ConstMatrix& weight = gemm.weight;
  const bool row_major = has_aligned_rows(weight);
  const int sms = properties(execution.device.gpu).sms;
  // Its kernels come in clusters of two or more, and with one SM it launches none.
  const int target = std::max(2, execution.options.max_sms.value_or(sms));
  return {.gpu = execution.device.gpu,
          .sm_target = target < sms ? target : 0,
          .type = gemm.dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F,
          .epilogue = epilogue_of(gemm),
          .weight_operation = row_major ? CUBLAS_OP_T : CUBLAS_OP_N,
          .weight = layout_of_row_major(row_major ? weight : weight.transposed()),
          .x = layout_of_row_major(gemm.x),
          .residual = layout_of_row_major(gemm.residual.value_or(gemm.out)),
          .out = layout_of_row_major(gemm.out)};
}

Owned<cublasLtMatrixLayout_t> describe(cudaDataType_t type, const Layout& layout) {
  cublasLtMatrixLayout_t raw = nullptr;
  require(cublaslt().create_layout(&raw, type, layout.rows, layout.columns, layout.leading_stride),
          "describing a matrix");
  return {raw, cublaslt().destroy_layout};
}

Owned<cublasLtMatmulDesc_t> describe(const Problem& problem, const void* bias) {
  cublasLtMatmulDesc_t raw = nullptr;
  require(cublaslt().create_operation(&raw, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "describing a product");
  Owned<cublasLtMatmulDesc_t> operation(raw, cublaslt().destroy_operation);
  const auto set = [raw](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    require(cublaslt().set_operation(raw, attribute, &value, sizeof(value)),
            "describing a product");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, problem.weight_operation);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
  set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, problem.sm_target);
  if (bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  return operation;
}

struct Descriptors {
  Descriptors(const Problem& problem, const void* bias)
      : operation(describe(problem, bias)),
        weight(describe(problem.type, problem.weight)),
        x(describe(problem.type, problem.x)),
        residual(describe(problem.type, problem.residual)),
        out(describe(problem.type, problem.out)) {}

  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> weight;
  Owned<cublasLtMatrixLayout_t> x;
  Owned<cublasLtMatrixLayout_t> residual;
  Owned<cublasLtMatrixLayout_t> out;
};

Owned<cublasLtMatmulPreference_t> make_preference() {
  cublasLtMatmulPreference_t raw = nullptr;
  require(cublaslt().create_preference(&raw), "setting preferences");
  Owned<cublasLtMatmulPreference_t> preference(raw, cublaslt().destroy_preference);
  const auto set = [raw](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require(cublaslt().set_preference(raw, attribute, &value, sizeof(value)),
            "setting preferences");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{kGemmWorkspaceBytes});
  // The other schemes round the partial sums of a split K to 16 bits.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // Stating the true alignment instead would let a tensor's address change the result's bits.
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(attribute, std::uint32_t{16});
  }
  return preference;
}

/// The heuristic takes a limit on SMs to leave whole clusters of eight. On a partition some are
/// broken up, and a kernel that counts on them takes two waves instead of one.
void shrink_clusters(cublasLtMatmulAlgo_t& algorithm, int gpu, const Descriptors& described) {
  constexpr std::uint16_t kPair = CUBLASLT_CLUSTER_SHAPE_1x2x1;
  cublasLtMatmulAlgo_t shrunk = algorithm;
  cublasLtMatmulHeuristicResult_t verdict{};
  if (cublaslt().set_algorithm(&shrunk, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &kPair,
                               sizeof(kPair)) == CUBLAS_STATUS_SUCCESS &&
      cublaslt().check_algorithm(cublaslt_handle(gpu), described.operation.get(),
                                 described.weight.get(), described.x.get(),
                                 described.residual.get(), described.out.get(), &shrunk,
                                 &verdict) == CUBLAS_STATUS_SUCCESS &&
      verdict.workspaceSize <= kGemmWorkspaceBytes) {
    algorithm = shrunk;
  }
}

std::vector<cublasLtMatmulAlgo_t> ask_heuristic(const Problem& problem,
                                                const Descriptors& described) {
  std::array<cublasLtMatmulHeuristicResult_t, kCublasLtCandidates> results{};

  int count = 0;
  const cublasStatus_t status = cublaslt().heuristic(
      cublaslt_handle(problem.gpu), described.operation.get(), described.weight.get(),
      described.x.get(), described.residual.get(), described.out.get(), make_preference().get(),
      kCublasLtCandidates, results.data(), &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  require(status, "choosing a kernel");

  std::vector<cublasLtMatmulAlgo_t> algorithms;
  for (int i = 0; i < count; ++i) {
    if (results[i].state == CUBLAS_STATUS_SUCCESS) algorithms.push_back(results[i].algo);
  }
  if (problem.sm_target != 0) {
    for (cublasLtMatmulAlgo_t& algorithm : algorithms)
      shrink_clusters(algorithm, problem.gpu, described);
  }
  return algorithms;
}

/// All that calls of one problem share. cuBLASLt only reads it, so threads may too.
struct Prepared {
  // The heuristic reads only the bias pointer's alignment, and its answer must serve any bias.
  Prepared(const Problem& problem, bool biased)
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      : described(problem, biased ? reinterpret_cast<const void*>(16) : nullptr),
        algorithms(ask_heuristic(problem, described)) {}

  Descriptors described;
  std::vector<cublasLtMatmulAlgo_t> algorithms;
};

std::shared_ptr<const Prepared> prepare(const Problem& problem, bool biased) {
  static std::mutex mutex;
  // Never destroyed: cuBLASLt may have been unloaded by then.
  static auto& remembered = *new std::map<Problem, std::shared_ptr<const Prepared>>;
  const std::lock_guard lock(mutex);
  if (const auto found = remembered.find(problem); found != remembered.end()) return found->second;
  if (remembered.size() == kMaxRememberedProblems) remembered.clear();
  return remembered.emplace(problem, std::make_shared<Prepared>(problem, biased)).first->second;
}

}  // namespace

bool is_supported(const Gemm& gemm, const Execution& execution) {
  return !prepare(problem_of(gemm, execution), gemm.bias != nullptr)->algorithms.empty();
}

void run_gemm(const Gemm& gemm, const Execution& execution, int candidate, void* workspace) {
  const Problem problem = problem_of(gemm, execution);
  const std::shared_ptr<const Prepared> prepared = prepare(problem, gemm.bias != nullptr);
  const auto& [described, algorithms] = *prepared;
  if (algorithms.empty()) {
    throw DeviceError(fmt::format("cuBLASLt has no {} kernel for {} tokens, {} -> {} on this GPU",
                                  name(gemm.dtype), gemm.x.rows, gemm.x.columns, gemm.out.columns));
  }
  const auto with_bias = gemm.bias != nullptr ? describe(problem, gemm.bias)
                                              : Owned<cublasLtMatmulDesc_t>(nullptr, nullptr);
  const float alpha = 1;
  const float beta = gemm.residual ? 1 : 0;  // At zero, a dirty `out` is not read.
  require(cublaslt().matmul(
              cublaslt_handle(problem.gpu), (with_bias ? with_bias : described.operation).get(),
              &alpha, gemm.weight.data, described.weight.get(), gemm.x.data, described.x.get(),
              &beta, gemm.residual.value_or(gemm.out).data, described.residual.get(), gemm.out.data,
              described.out.get(), &algorithms[candidate < std::ssize(algorithms) ? candidate : 0],
              workspace, kGemmWorkspaceBytes, execution.stream),
          "launching a product");
}

}  // namespace tilepipe::gpu
