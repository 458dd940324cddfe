#include "cuda/gpu.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <string_view>
#include <vector>

#include "tilepipe/errors.hpp"

#if TILEPIPE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace tilepipe::gpu {
namespace {

struct Inventory {
  std::vector<Properties> gpus = {};
  std::string why_empty = {};
};

Inventory take_inventory() {
#if TILEPIPE_HAS_CUDA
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
#else
  return {.why_empty =
              "tilepipe was built without CUDA; install the CUDA 13 toolkit and build it again "
              "with TILEPIPE_CUDA=ON"};
#endif
}

const Inventory& inventory() {
  static const Inventory instance = take_inventory();
  return instance;
}

}  // namespace

int count() {
  return static_cast<int>(inventory().gpus.size());
}

std::string why_unavailable() {
  return inventory().why_empty;
}

const Properties& properties(int ordinal) {
  if (ordinal < 0 || ordinal >= count()) {
    throw InvalidArgument(fmt::format(
        "tilepipe cannot use GPU {}: {}", ordinal,
        count() == 0 ? why_unavailable() : fmt::format("the last one is GPU {}", count() - 1)));
  }
  return inventory().gpus[ordinal];
}

Kernel wanted_kernel(Kernel asked) {
  static const bool is_set = [] {
    const char* value = std::getenv("TILEPIPE_PORTABLE");  // NOLINT(concurrency-mt-unsafe)
    return value != nullptr && std::string_view(value) == "1";
  }();
  return asked == Kernel::kAuto && is_set ? Kernel::kPortable : asked;
}

}  // namespace tilepipe::gpu
