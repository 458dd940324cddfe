#include "backend/cuda/driver.hpp"

#include <fmt/format.h>

#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {

void* find_driver_function(const char* name, int version) {
  void* function = nullptr;
  require(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault),
          fmt::format("finding {}", name));
  if (function == nullptr) throw DeviceError(fmt::format("tilepipe: the driver has no {}", name));
  return function;
}

void require(CUresult status, std::string_view action) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  TILEPIPE_DRIVER(cuGetErrorString, 6000)(status, &text);
  throw DeviceError(fmt::format("tilepipe: {}: {} (driver error {})", action,
                                text != nullptr ? text : "unknown", static_cast<int>(status)));
}

}  // namespace tilepipe::gpu
