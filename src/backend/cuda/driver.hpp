// Functions of the CUDA driver. They are looked up rather than linked, so that the library loads on
// a machine with no driver.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>

#include "backend/cuda/runtime.hpp"

namespace tilepipe::gpu {

/// Throws DeviceError if the driver lacks the function.
void* find_driver_function(const char* name, int version);

/// Throws DeviceError, which names `action`, unless the status is success.
void require(CUresult status, std::string_view action);

}  // namespace tilepipe::gpu

/// A driver function, found once for each place that names it. `version` is the suffix of its type
/// in cudaTypedefs.h, so the signature is the one asked for: TILEPIPE_DRIVER(cuDeviceGet, 2000).
#define TILEPIPE_DRIVER(name, version)                                      \
  ([] {                                                                     \
    static const auto function = reinterpret_cast<PFN_##name##_v##version>( \
        ::tilepipe::gpu::find_driver_function(#name, version));             \
    return function;                                                        \
  }())
