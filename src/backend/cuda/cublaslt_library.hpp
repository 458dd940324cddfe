// cuBLASLt, loaded on first use, so that tilepipe also loads on machines that lack it.
#pragma once

#include <cublasLt.h>

#include <string_view>

namespace tilepipe::gpu {

struct CublasLt {
  decltype(&cublasLtGetStatusString) status_string;
  decltype(&cublasLtCreate) create_handle;
  decltype(&cublasLtMatmulDescCreate) create_operation;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation;
  decltype(&cublasLtMatmulDescDestroy) destroy_operation;
  decltype(&cublasLtMatrixLayoutCreate) create_layout;
  decltype(&cublasLtMatrixLayoutDestroy) destroy_layout;
  decltype(&cublasLtMatmulPreferenceCreate) create_preference;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
  decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference;
  decltype(&cublasLtMatmulAlgoGetHeuristic) heuristic;
  decltype(&cublasLtMatmulAlgoConfigSetAttribute) set_algorithm;
  decltype(&cublasLtMatmulAlgoCheck) check_algorithm;
  decltype(&cublasLtMatmul) matmul;
};

/// Throws DeviceError if the library cannot be found.
const CublasLt& cublaslt();

/// The handle of a GPU, which must be current. All threads and streams share it.
cublasLtHandle_t cublaslt_handle(int ordinal);

/// Throws DeviceError, which names `action`, unless the status is success.
void require(cublasStatus_t status, std::string_view action);

}  // namespace tilepipe::gpu
