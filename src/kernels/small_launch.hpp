// Launches a small kernel so that its blocks are in place when the kernel before it ends.
#pragma once

#include <cuda_runtime.h>

namespace tilepipe::kernels {

struct SmallLaunch {
  cudaStream_t stream;
  bool starts_early;  ///< Only code from PTX for sm_90 or later may.

  /// The kernel must call ptx::wait_for_earlier_kernels() before it touches memory.
  template <typename... Parameters>
  cudaError_t operator()(void (*kernel)(Parameters...), dim3 blocks, unsigned threads,
                         const auto&... arguments) const {
    cudaLaunchAttribute dependent{};
    dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{blocks, threads, 0, stream, &dependent, starts_early ? 1U : 0U};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }
};

}  // namespace tilepipe::kernels
