// Barriers in shared memory, and the other ways in which warps and blocks meet.
#pragma once

#include <cuda/ptx>

#include <cstdint>

namespace tilepipe::ptx {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ std::uint32_t address_in(int rank, const void* pointer) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// An mbarrier. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
 public:
  __device__ __forceinline__ void init(std::uint32_t arrivals) {
    cuda::ptx::mbarrier_init(&state_, arrivals);
  }

  __device__ __forceinline__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  /// One arrival for a warp, after all that its lanes did before.
  __device__ __forceinline__ void arrive_as_warp(int lane) {
    __syncwarp();
    if (lane == 0) arrive();
    // Without this ptxas takes the warp for diverged, and keeps loops off the uniform registers.
    __syncwarp();
  }

  __device__ __forceinline__ void arrive_expecting(std::uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Adds to the bytes that the phase waits for. Call it before this thread's own arrival.
  __device__ __forceinline__ void expect(std::uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives at block `rank`'s barrier. It hands over no data: cuda::ptx's form does, and pays for
  /// that with a fence.
  __device__ __forceinline__ void arrive_in(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, this))
                 : "memory");
  }

  /// Whether the phase with this number has ended. Only its parity counts.
  __device__ __forceinline__ bool has_passed(std::uint32_t phase) {
    return cuda::ptx::mbarrier_test_wait_parity(&state_, phase & 1);
  }

  /// Needs no deadline: whoever it waits for is resident, and all of its own waits end.
  __device__ __forceinline__ void wait(std::uint32_t phase) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, phase & 1)) {
    }
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t address() const {
    return shared_address(this);
  }

 private:
  std::uint64_t state_;
};

/// Waits until a counter in shared memory, which only grows, has reached `value`. Call from a whole
/// warp.
__device__ __forceinline__ void wait_for_count(const std::uint32_t& counter, std::uint32_t value) {
  std::uint32_t seen;
  do {
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
                 : "=r"(seen)
                 : "r"(shared_address(&counter))
                 : "memory");
  } while (__any_sync(~0U, static_cast<std::int32_t>(seen - value) < 0));
}

/// It hands over no data, so it needs no fence.
__device__ __forceinline__ void set_count(std::uint32_t& counter, std::uint32_t value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&counter)), "r"(value)
               : "memory");
}

/// True in one lane of a converged warp, always the same one. Unlike a test of the lane number, it
/// tells the compiler that what follows is uniform.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// The value, which all lanes hold already, in a form that the compiler knows to be uniform.
__device__ __forceinline__ int uniform(int value) {
  return __shfl_sync(~0U, value, 0);
}

/// The lane's number, from which nothing is worked out ahead of this point.
__device__ __forceinline__ int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

/// Makes this thread's new barriers usable by the cluster once it has met.
__device__ __forceinline__ void publish_barriers() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

/// The two halves of a meeting of all the cluster's threads. Each thread may work in between.
__device__ __forceinline__ void arrive_at_cluster() {
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
}
__device__ __forceinline__ void wait_for_cluster() {
  cuda::ptx::barrier_cluster_wait();
}

/// Stores to block `rank`, and counts the 8 bytes on that block's barrier.
__device__ __forceinline__ void send_to(int rank, std::uint64_t* target, std::uint64_t value,
                                        Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
          address_in(rank, target)),
      "l"(value), "r"(address_in(rank, &barrier))
      : "memory");
}

/// Stores to block `rank`, ahead of all that this thread does afterwards.
__device__ __forceinline__ void store_in(int rank, std::uint32_t* target, std::uint32_t value) {
  asm volatile("st.relaxed.cluster.shared::cluster.u32 [%0], %1; fence.acq_rel.cluster;" ::"r"(
                   address_in(rank, target)),
               "r"(value)
               : "memory");
}

/// Under a dependent launch, waits until all earlier work on the stream is done and visible.
__device__ __forceinline__ void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace tilepipe::ptx
