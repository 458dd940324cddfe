#include "backend/cuda/cublaslt_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <map>
#include <mutex>
#include <string>

#include "backend/cuda/cublaslt_route.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {
namespace {

void* open_library() {
  const std::string name = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  // The bare name also finds a copy that is loaded already, such as PyTorch's. One for CUDA 12
  // brings version 12, whose interface is the same in all that this route uses.
  for (const std::string& path :
       {name, TILEPIPE_CUDA_LIBRARY_DIR "/" + name, std::string("libcublasLt.so.12")}) {
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) return library;
  }
  throw DeviceError(fmt::format(
      "the cuBLASLt route needs {}: install it, as with pip install 'nvidia-cublas=={}.*', or add "
      "its folder to LD_LIBRARY_PATH ({})",
      name, CUBLAS_VER_MAJOR, dlerror()));  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
}

CublasLt load() {
  void* library = open_library();
  const auto find = [library]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr) throw DeviceError(fmt::format("cuBLASLt has no {}", symbol));
  };
  CublasLt functions{};
  find(functions.status_string, "cublasLtGetStatusString");
  find(functions.create_handle, "cublasLtCreate");
  find(functions.create_operation, "cublasLtMatmulDescCreate");
  find(functions.set_operation, "cublasLtMatmulDescSetAttribute");
  find(functions.destroy_operation, "cublasLtMatmulDescDestroy");
  find(functions.create_layout, "cublasLtMatrixLayoutCreate");
  find(functions.destroy_layout, "cublasLtMatrixLayoutDestroy");
  find(functions.create_preference, "cublasLtMatmulPreferenceCreate");
  find(functions.set_preference, "cublasLtMatmulPreferenceSetAttribute");
  find(functions.destroy_preference, "cublasLtMatmulPreferenceDestroy");
  find(functions.heuristic, "cublasLtMatmulAlgoGetHeuristic");
  find(functions.set_algorithm, "cublasLtMatmulAlgoConfigSetAttribute");
  find(functions.check_algorithm, "cublasLtMatmulAlgoCheck");
  find(functions.matmul, "cublasLtMatmul");
  return functions;
}

}  // namespace

const CublasLt& cublaslt() {
  static const CublasLt functions = load();
  return functions;
}

bool has_cublaslt() {
  static const bool loads = [] {
    try {
      cublaslt();
      return true;
    } catch (const DeviceError&) {
      return false;
    }
  }();
  return loads;
}

cublasLtHandle_t cublaslt_handle(int ordinal) {
  static std::mutex mutex;
  // Never destroyed: that would wait for the GPU, and graphs may still hold the handle's kernels.
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  if (!handles.contains(ordinal)) {
    cublasLtHandle_t handle = nullptr;
    require(cublaslt().create_handle(&handle), "creating a handle");
    handles[ordinal] = handle;
  }
  return handles[ordinal];
}

void require(cublasStatus_t status, std::string_view action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw DeviceError(
      fmt::format("cuBLASLt failed while {}: {}", action, cublaslt().status_string(status)));
}

}  // namespace tilepipe::gpu
