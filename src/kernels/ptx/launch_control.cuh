// What a kernel for any GPU can do about its own launch, where the GPU has the means.
#pragma once

#include <cstdint>

namespace tilepipe::ptx {

/// Under a dependent launch, which came with sm_90, waits until all earlier work on the stream is
/// done and visible.
__device__ __forceinline__ void wait_if_launched_early() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Unlike threadIdx.x it is read anew each time, so what follows from it is not computed ahead of
/// all loops and kept in registers that the main loop needs.
__device__ __forceinline__ int thread_number() {
  int number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  __builtin_assume(number >= 0 && number < 1024);
  return number;
}

__device__ __forceinline__ std::uint32_t sm_number() {
  std::uint32_t number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  return number;
}

/// Cluster Launch Control, which came with sm_100. It lies in shared memory, and one thread uses
/// it.
class LaunchControl {
 public:
#if __CUDA_ARCH__ >= 1000
  static constexpr bool kExists = true;

  __device__ __forceinline__ void init() {
    phase_ = 0;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(
                     address_of(&barrier_))
                 : "memory");
  }

  /// Cancels a block of this launch that has not started. After a failure it must not be called
  /// again. Which block it was is never read, because nothing is promised about their order.
  __device__ __forceinline__ bool try_cancel() {
    const std::uint32_t barrier = address_of(&barrier_);
    const std::uint32_t reply = address_of(reply_);
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 16;"
        " clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
        " [%0], [%1];" ::"r"(reply),
        "r"(barrier)
        : "memory");
    // The hardware answers whatever other blocks do, so this needs no deadline.
    for (std::uint32_t has_reply = 0; has_reply == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(has_reply)
          : "r"(barrier), "r"(phase_)
          : "memory");
    }
    phase_ ^= 1;
    std::uint32_t is_cancelled;
    // The fence keeps the next reply, which the async proxy writes, behind this read.
    asm volatile(
        "{ .reg .pred p; .reg .b128 reply; ld.shared.b128 reply, [%1];"
        " clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, reply;"
        " selp.u32 %0, 1, 0, p; fence.proxy.async.shared::cta; }"
        : "=r"(is_cancelled)
        : "r"(reply)
        : "memory");
    return is_cancelled != 0;
  }
#else
  static constexpr bool kExists = false;

  __device__ __forceinline__ void init() {}
  __device__ __forceinline__ bool try_cancel() {
    return false;
  }
#endif

 private:
  __device__ __forceinline__ static std::uint32_t address_of(const void* pointer) {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
  }

  alignas(16) std::uint64_t reply_[2];
  std::uint64_t barrier_;
  std::uint32_t phase_;
};

}  // namespace tilepipe::ptx
