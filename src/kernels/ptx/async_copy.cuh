// Copies of 16 bytes from global to shared memory that a thread does not wait for. They bypass L1,
// so they may read what another block has just published.
#pragma once

#include <cstdint>

#include "kernels/ptx/basics.cuh"

namespace tilepipe::ptx {

#define TILEPIPE_COPY_IF(hint, operands)                                    \
  "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global" hint \
  ".L2::256B [%0], [%1], 16" operands "; }"

// Several versions of ptxas can turn a copy with a policy into an illegal instruction. Code that
// has never run, and which a driver may compile, does without.
#if __CUDA_ARCH__ >= 1000
#define TILEPIPE_COPY_WITH_POLICY_IF(operands, policy) TILEPIPE_COPY_IF("", operands)
#else
#define TILEPIPE_COPY_WITH_POLICY_IF(operands, policy) \
  TILEPIPE_COPY_IF(".L2::cache_hint", operands policy)
#endif

/// Copies unless `is_wanted` is zero. A miss brings 256 bytes into L2: the next copies want them,
/// and DRAM prefers long runs.
TILEPIPE_DEVICE void copy_if(std::uint32_t is_wanted, std::uint32_t target, const void* source) {
  asm volatile(TILEPIPE_COPY_IF("", "")::"r"(target), "l"(source), "r"(is_wanted) : "memory");
}
TILEPIPE_DEVICE void copy_if(std::uint32_t is_wanted, std::uint32_t target, const void* source,
                             std::uint64_t policy) {
  asm volatile(TILEPIPE_COPY_WITH_POLICY_IF("", ", %3")::"r"(target), "l"(source), "r"(is_wanted),
               "l"(policy)
               : "memory");
}

/// Reads only the first `bytes`, and fills up with zeros.
TILEPIPE_DEVICE void copy_part_if(std::uint32_t is_wanted, std::uint32_t target, const void* source,
                                  int bytes) {
  asm volatile(TILEPIPE_COPY_IF("", ", %3")::"r"(target), "l"(source), "r"(is_wanted), "r"(bytes)
               : "memory");
}
TILEPIPE_DEVICE void copy_part_if(std::uint32_t is_wanted, std::uint32_t target, const void* source,
                                  int bytes, std::uint64_t policy) {
  asm volatile(TILEPIPE_COPY_WITH_POLICY_IF(", %3", ", %4")::"r"(target), "l"(source),
               "r"(is_wanted), "r"(bytes), "l"(policy)
               : "memory");
}

#undef TILEPIPE_COPY_WITH_POLICY_IF
#undef TILEPIPE_COPY_IF

/// Makes a group of this thread's copies since the last one. It may be empty.
TILEPIPE_DEVICE void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
TILEPIPE_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace tilepipe::ptx
