// Cluster Launch Control, which came with sm_100. It lies in shared memory, and one thread uses it.
#pragma once

#include "kernels/ptx/basics.cuh"

#if __CUDA_ARCH__ >= 1000
#include "kernels/ptx/barrier.cuh"
#endif

namespace tilepipe::ptx {

class LaunchControl {
 public:
#if __CUDA_ARCH__ >= 1000
  static constexpr bool kExists = true;

  TILEPIPE_DEVICE void init() {
    phase_ = 0;
    barrier_.init(1);
    fence_shared_for_tma();
  }

  /// Cancels a block of this launch that has not started. After a failure it must not be called
  /// again. Which block it was is never read, because nothing is promised about their order.
  TILEPIPE_DEVICE bool try_cancel() {
    barrier_.arrive_expecting(sizeof(reply_));
    asm volatile(
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
        " [%0], [%1];" ::"r"(shared_address(reply_)),
        "r"(barrier_.address())
        : "memory");
    barrier_.wait(phase_++);  // The hardware answers whatever other blocks do.
    std::uint32_t is_cancelled;
    // The fence keeps the next reply, which the async proxy writes, behind this read.
    asm volatile(
        "{ .reg .pred p; .reg .b128 reply; ld.shared.b128 reply, [%1];"
        " clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, reply;"
        " selp.u32 %0, 1, 0, p; fence.proxy.async.shared::cta; }"
        : "=r"(is_cancelled)
        : "r"(shared_address(reply_))
        : "memory");
    return is_cancelled != 0;
  }

 private:
  alignas(16) std::uint64_t reply_[2];
  Barrier barrier_;
  std::uint32_t phase_;
#else
  static constexpr bool kExists = false;

  TILEPIPE_DEVICE void init() {}
  TILEPIPE_DEVICE bool try_cancel() {
    return false;
  }
#endif
};

}  // namespace tilepipe::ptx
