// Barriers in shared memory, and the other ways in which warps and blocks synchronise.
#pragma once

#include <cuda/ptx>

#include <cstdint>

#include "kernels/ptx/basics.cuh"

namespace tilepipe::ptx {

/// The same place in the shared memory of the cluster's block `rank`.
TILEPIPE_DEVICE std::uint32_t address_in(int rank, const void* pointer) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// An mbarrier. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
 public:
  TILEPIPE_DEVICE void init(std::uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }

  TILEPIPE_DEVICE void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  TILEPIPE_DEVICE void arrive_if(bool is_due) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(std::uint32_t{is_due})
        : "memory");
  }

  /// One arrival for a warp, after all that its lanes did before.
  TILEPIPE_DEVICE void arrive_as_warp(int lane) {
    __syncwarp();
    if (lane == 0) arrive();
    // Without this ptxas takes the warp for diverged, and keeps loops off the uniform registers.
    __syncwarp();
  }

  TILEPIPE_DEVICE void arrive_expecting(std::uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Adds to the bytes that the phase waits for. Call it before this thread's own arrival.
  TILEPIPE_DEVICE void expect(std::uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives at block `rank`'s barrier. It hands over no data: cuda::ptx's form does, and pays for
  /// that with a fence.
  TILEPIPE_DEVICE void arrive_in(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, this))
                 : "memory");
  }

  /// The same under a predicate. In a branch that only some lanes take, nvcc may work out the base
  /// of shared memory again, and ptxas then takes it and the warp's later loops for divergent.
  TILEPIPE_DEVICE void arrive_in(int rank, bool is_due) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
            "r"(address_in(rank, this)),
        "r"(std::uint32_t{is_due})
        : "memory");
  }

  /// arrive_expecting() at block `rank`'s barrier.
  TILEPIPE_DEVICE void arrive_expecting_in(int rank, std::uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in(rank, this)),
        "r"(bytes)
        : "memory");
  }

  /// Whether the phase with this number has ended. Only its parity counts.
  TILEPIPE_DEVICE bool has_passed(std::uint32_t phase) {
    return cuda::ptx::mbarrier_test_wait_parity(&state_, phase & 1);
  }

  /// Needs no deadline: whoever it waits for is resident, and all of its own waits end.
  TILEPIPE_DEVICE void wait(std::uint32_t phase) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, phase & 1)) {
    }
  }

  TILEPIPE_DEVICE std::uint32_t address() const { return shared_address(this); }

 private:
  std::uint64_t state_;
};

/// Waits until a counter in shared memory, which only grows, has reached `value`. Call from a whole
/// warp.
TILEPIPE_DEVICE void wait_for_count(const std::uint32_t& counter, std::uint32_t value) {
  std::uint32_t seen;
  do {
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
                 : "=r"(seen)
                 : "r"(shared_address(&counter))
                 : "memory");
  } while (__any_sync(~0U, static_cast<std::int32_t>(seen - value) < 0));
}

/// It hands over no data, so it needs no fence.
TILEPIPE_DEVICE void set_count(std::uint32_t& counter, std::uint32_t value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&counter)), "r"(value)
               : "memory");
}

/// True in one lane of a converged warp, always the same one. Unlike a test of the lane number, it
/// tells the compiler that what follows is uniform.
TILEPIPE_DEVICE bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Makes this thread's new barriers usable by the cluster after its barrier.
TILEPIPE_DEVICE void publish_barriers() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

/// Orders this thread's plain accesses to shared memory with bulk copies.
TILEPIPE_DEVICE void fence_shared_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// The two halves of the barrier for all the cluster's threads. Each thread may work in between.
TILEPIPE_DEVICE void arrive_at_cluster() {
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
}
TILEPIPE_DEVICE void wait_for_cluster() {
  cuda::ptx::barrier_cluster_wait();
}

/// Stores to block `rank`, and counts the 8 bytes on that block's barrier.
TILEPIPE_DEVICE void send_to(int rank, std::uint64_t* target, std::uint64_t value,
                             Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
          address_in(rank, target)),
      "l"(value), "r"(address_in(rank, &barrier))
      : "memory");
}

/// The same for four floats, between addresses that address_in() gave.
TILEPIPE_DEVICE void send_four(std::uint32_t target, const float* values, std::uint32_t barrier,
                               bool is_due) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;\n"
      "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], "
      "{%1, %2, %3, %4}, [%5]; }" ::"r"(target),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier),
      "r"(std::uint32_t{is_due})
      : "memory");
}

/// Stores to block `rank`, ahead of all that this thread does afterwards.
TILEPIPE_DEVICE void store_in(int rank, std::uint32_t* target, std::uint32_t value, bool is_due) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"
      "@p st.relaxed.cluster.shared::cluster.u32 [%0], %1; fence.acq_rel.cluster; }" ::"r"(
          address_in(rank, target)),
      "r"(value), "r"(std::uint32_t{is_due})
      : "memory");
}

template <int kRegisters>
TILEPIPE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TILEPIPE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace tilepipe::ptx
