// Awkward neighbours for tilepipe's kernel, called through ctypes. Each kernel has a time limit,
// and each function returns a CUDA status.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "clock.cuh"

namespace {

__global__ void copy_late_kernel(std::uint64_t* target, const std::uint64_t* source,
                                 std::int64_t count, std::int64_t delay_ns) {
  asm volatile("griddepcontrol.launch_dependents;");
  sleep_for(delay_ns);
  const std::int64_t step = gridDim.x * blockDim.x;
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
    target[i] = source[i];
  }
}

__global__ void hold_kernel(const volatile int* release, volatile int* expired,
                            volatile int* arrived, std::int64_t limit_ns) {
  arrived[blockIdx.x] = 1;
  __threadfence_system();
  const std::int64_t start_ns = now_ns();
  while (*release == 0) {
    if (now_ns() - start_ns > limit_ns) {
      *expired = 1;
      return;
    }
    sleep_for(20'000);
  }
}

}  // namespace

extern "C" int copy_late(std::uint64_t* target, const std::uint64_t* source, std::int64_t bytes,
                         std::int64_t delay_ns, cudaStream_t stream) {
  copy_late_kernel<<<4, 256, 0, stream>>>(target, source, bytes / sizeof(std::uint64_t), delay_ns);
  return cudaGetLastError();
}

extern "C" int hold_sms(std::int64_t count, const int* release, int* expired, int* arrived,
                        std::int64_t limit_ns, cudaStream_t stream) {
  // Over half of an SM's shared memory, so that neither another such block nor ours fits beside it.
  constexpr int kSharedBytes = 200 * 1024;
  const cudaError_t status =
      cudaFuncSetAttribute(hold_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (status != cudaSuccess) return status;
  hold_kernel<<<count, 1, kSharedBytes, stream>>>(release, expired, arrived, limit_ns);
  return cudaGetLastError();
}

extern "C" int make_partition_stream(std::int64_t ordinal, std::int64_t sms, CUstream* stream,
                                     unsigned* granted) {
  CUdevice device{};
  CUdevResource whole{};
  CUdevResource part{};
  CUdevResourceDesc description{};
  CUgreenCtx context{};
  unsigned parts = 1;
  CUresult status = cuDeviceGet(&device, ordinal);
  if (!status) status = cuDeviceGetDevResource(device, &whole, CU_DEV_RESOURCE_TYPE_SM);
  if (!status) status = cuDevSmResourceSplitByCount(&part, &parts, &whole, nullptr, 0, sms);
  if (!status) status = cuDevResourceGenerateDesc(&description, &part, 1);
  if (!status)
    status = cuGreenCtxCreate(&context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  if (!status) status = cuGreenCtxStreamCreate(stream, context, CU_STREAM_NON_BLOCKING, 0);
  *granted = part.sm.smCount;
  return status;
}
