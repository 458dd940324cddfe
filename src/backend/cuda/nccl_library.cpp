#include "backend/cuda/nccl_library.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {
namespace {

void* open_nccl() {
  // The bare name also finds a copy that is loaded already, such as PyTorch's.
  for (const char* path : {"libnccl.so.2", TILEPIPE_CUDA_LIBRARY_DIR "/libnccl.so.2"}) {
    if (void* library = dlopen(path, RTLD_LAZY | RTLD_LOCAL)) return library;
  }
  throw DeviceError("NCCL was not found: add the folder of libnccl.so.2 to LD_LIBRARY_PATH");
}

NcclLibrary load_nccl() {
  void* library = open_nccl();
  const auto find = [library]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr) throw DeviceError(fmt::format("NCCL has no {}", symbol));
  };
  NcclLibrary functions{};
  find(functions.status_string, "ncclGetErrorString");
  find(functions.last_error, "ncclGetLastError");
  find(functions.make_id, "ncclGetUniqueId");
  find(functions.init_rank, "ncclCommInitRank");
  find(functions.destroy, "ncclCommDestroy");
  find(functions.abort, "ncclCommAbort");
  find(functions.all_reduce, "ncclAllReduce");
  return functions;
}

}  // namespace

const NcclLibrary& nccl_library() {
  static const NcclLibrary functions = load_nccl();
  return functions;
}

void require(NcclStatus status, std::string_view action) {
  if (status == NcclStatus::kSuccess) return;
  throw DeviceError(fmt::format("NCCL failed while {}: {} [{}]", action,
                                nccl_library().status_string(status),
                                nccl_library().last_error(nullptr)));
}

}  // namespace tilepipe::gpu
