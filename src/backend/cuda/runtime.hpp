// Small helpers over the CUDA runtime, for code that is only built with the toolkit.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string_view>

#include "backend/gpus.hpp"

namespace tilepipe::gpu {

/// Throws DeviceError, which names `action`, unless the status is success.
void require(cudaError_t status, std::string_view action);

/// Lets this thread allocate and load modules while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Loads a kernel on its first use for this GPU, which must be current, and allows it so much
/// shared memory.
void load_with_shared_bytes(const void* kernel, int ordinal, int bytes);

/// For destructors: runs `release` with the GPU current and ignores CUDA's errors, so that it is
/// harmless while a stream is being captured and while the process exits. In a forked child it
/// does nothing.
void release_on(int ordinal, const std::function<void()>& release) noexcept;

}  // namespace tilepipe::gpu
