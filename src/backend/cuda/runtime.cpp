#include "backend/cuda/runtime.hpp"

#include <fmt/format.h>

#include <set>

#include "backend/cuda/driver.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {

void require(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // It is reported here, so the next call must not find it again.
  const std::string text = fmt::format("tilepipe: {}: {} ({})", action, cudaGetErrorString(status),
                                       cudaGetErrorName(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemoryError(text);
  throw DeviceError(text);
}

Inventory take_inventory() {
  // Any driver for one major version of CUDA serves all its minor versions.
  constexpr const char* kInstallDriver =
      CUDART_VERSION / 1000 == 13 ? "install driver 580 or later" : "install the newest driver";
  Inventory found;
  int total = 0;
  cudaError_t status = cudaGetDeviceCount(&total);
  for (int ordinal = 0; status == cudaSuccess && ordinal < total; ++ordinal) {
    cudaDeviceProp gpu{};
    status = cudaGetDeviceProperties(&gpu, ordinal);
    found.gpus.push_back({gpu.name, gpu.multiProcessorCount, gpu.major * 10 + gpu.minor});
  }
  if (status == cudaSuccess) return found;
  cudaGetLastError();  // Leaves no error behind for an unrelated call to find.
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) {
    return {.why_empty = fmt::format("no NVIDIA driver is loaded; {}", kInstallDriver)};
  }
  if (status == cudaErrorInsufficientDriver) {
    return {.why_empty = fmt::format(
                "the driver supports CUDA {}.{}, and tilepipe needs CUDA {}; {}", driver / 1000,
                driver % 1000 / 10, CUDART_VERSION / 1000, kInstallDriver)};
  }
  return {.why_empty = cudaGetErrorString(status)};
}

CurrentDevice::CurrentDevice(int ordinal) {
  if (ordinal < 0) return;
  int current = 0;
  require(cudaGetDevice(&current), "reading the current GPU");
  // Setting it anyway would replace a green context that the caller has made current.
  if (current == ordinal && ordinal == 0) return;
  CUcontext previous = nullptr;
  require(TILEPIPE_DRIVER(cuCtxGetCurrent, 4000)(&previous), "reading the current GPU");
  if (current == ordinal && previous != nullptr) return;
  require(cudaSetDevice(ordinal), "selecting a GPU");
  previous_ = previous;
}

// cudaSetDevice() would make a context on GPU 0 for a thread that had none.
CurrentDevice::~CurrentDevice() {
  if (previous_) TILEPIPE_DRIVER(cuCtxSetCurrent, 4000)(*previous_);
}

RelaxedCapture::RelaxedCapture() {
  cudaThreadExchangeStreamCaptureMode(&mode_);
}

RelaxedCapture::~RelaxedCapture() {
  cudaThreadExchangeStreamCaptureMode(&mode_);
}

void load_with_shared_bytes(const void* kernel, int ordinal, int bytes) {
  // Loading may wait for kernels that wait for another thread's launch, so threads share no lock,
  // and each keeps its own list.
  thread_local std::set<std::pair<int, const void*>> loaded;
  if (loaded.contains({ordinal, kernel})) return;
  const RelaxedCapture relaxed;
  require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "loading the chain kernel");
  loaded.emplace(ordinal, kernel);
}

void release_on(int ordinal, const std::function<void()>& release) noexcept {
  if (is_forked_child()) return;
  try {
    const CurrentDevice current(ordinal);
    const RelaxedCapture relaxed;
    release();
  } catch (const DeviceError&) {  // CUDA has failed or ended, and has released everything itself.
  }
  cudaGetLastError();
}

}  // namespace tilepipe::gpu
