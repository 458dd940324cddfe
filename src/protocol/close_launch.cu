#include "protocol/close_launch.hpp"

namespace tilepipe::protocol {
namespace {

__global__ void close_kernel(const PlacedStage* stages, RunFault* fault, bool traps) {
  const PlacedStage stage = stages[threadIdx.x];
  const bool is_bad_run = __syncthreads_or(went_wrong(stage)) != 0;
  if (is_bad_run) {
    if (__syncthreads_or(observe<Scope::kSystem>(fault->is_raised) != 0) == 0) {
      fault->stages[threadIdx.x] = diagnose(stage);
      __syncthreads();
      if (threadIdx.x == 0) publish<Scope::kSystem>(fault->is_raised, 1);
    }
    if (traps && threadIdx.x == 0) {
      fence_before_marks<Scope::kSystem>();
      __trap();
    }
  }
  close_stage(stage, is_bad_run);
}

}  // namespace

cudaError_t launch_close(const PlacedStage* stages, int count, RunFault* fault, bool traps,
                         cudaStream_t stream) {
  close_kernel<<<1, count, 0, stream>>>(stages, fault, traps);
  return cudaGetLastError();
}

}  // namespace tilepipe::protocol
