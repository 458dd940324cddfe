// Copies of 16 bytes from global to shared memory that a thread does not wait for. They bypass L1,
// so they may read what another block has just published.
#pragma once

#include <cstdint>

namespace tilepipe::ptx {

/// Copies unless `is_wanted` is zero. A miss brings 256 bytes into L2: the next copies want them,
/// and DRAM prefers long runs.
__device__ __forceinline__ void copy_if(std::uint32_t is_wanted, std::uint32_t target,
                                        const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0;"
      " @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16; }" ::"r"(target),
      "l"(source), "r"(is_wanted)
      : "memory");
}

/// Reads only the first `bytes`, and fills up with zeros.
__device__ __forceinline__ void copy_part_if(std::uint32_t is_wanted, std::uint32_t target,
                                             const void* source, int bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0;"
      " @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }" ::"r"(target),
      "l"(source), "r"(bytes), "r"(is_wanted)
      : "memory");
}

/// Makes a group of this thread's copies since the last one. It may be empty.
__device__ __forceinline__ void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// A hint, so it may precede the writes of earlier kernels.
__device__ __forceinline__ void prefetch_into_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

}  // namespace tilepipe::ptx
