// The small instructions that kernels for any GPU share.
#pragma once

#include <cstdint>

/// Everything in a kernel is inlined, so that its objects dissolve into registers and constants.
#define TILEPIPE_DEVICE __device__ __forceinline__

namespace tilepipe::ptx {

TILEPIPE_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The value, which all lanes hold already, in a form that the compiler knows to be uniform.
TILEPIPE_DEVICE int uniform(int value) {
  return __shfl_sync(~0U, value, 0);
}

/// The same straight into a uniform register. Each kernel's loops were tuned with one of the two.
TILEPIPE_DEVICE int uniform_by_reduction(int value) {
  return __reduce_max_sync(~0U, value);
}

/// The same pointer. Left alone, the compiler may work it out again at each use in a loop.
template <typename T>
TILEPIPE_DEVICE T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

/// The same for a number.
TILEPIPE_DEVICE int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
TILEPIPE_DEVICE std::int64_t pinned(std::int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

/// The lane's number, from which nothing is worked out ahead of this point.
TILEPIPE_DEVICE int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

/// Unlike threadIdx.x it is read anew each time, so what follows from it is not computed ahead of
/// all loops and kept in registers that the main loop needs.
TILEPIPE_DEVICE int thread_number() {
  int number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  __builtin_assume(number >= 0 && number < 1024);
  return number;
}

TILEPIPE_DEVICE std::uint32_t sm_number() {
  std::uint32_t number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  return number;
}

/// A barrier for kWarps warps of the block, always the same ones.
template <int kWarps>
TILEPIPE_DEVICE void sync_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(kWarps * 32) : "memory");
}

/// Under a dependent launch, which came with sm_90, waits until all earlier work on the stream is
/// done and visible.
TILEPIPE_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// For a short kernel: the same, and the next kernel may then set itself up.
TILEPIPE_DEVICE void wait_and_admit_next_kernel() {
  wait_for_earlier_kernels();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// How long L2 should keep what a load brings in.
TILEPIPE_DEVICE std::uint64_t cache_policy(bool evict_first) {
  std::uint64_t first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

/// Asks L2 for the 128 bytes around an address.
TILEPIPE_DEVICE void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

/// Loads so many bytes through L1, or leaves `value` as it is. It has no branch.
template <int kBytes>
TILEPIPE_DEVICE void load_if(bool is_wanted, const void* source, std::uint32_t& value) {
#define TILEPIPE_LOAD_IF(type)                                                              \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.ca." type " %0, [%1]; }" \
               : "+r"(value)                                                                \
               : "l"(__cvta_generic_to_global(source)), "r"(std::uint32_t{is_wanted}))
  static_assert(kBytes == 1 || kBytes == 2);
  if constexpr (kBytes == 1) TILEPIPE_LOAD_IF("u8");
  if constexpr (kBytes == 2) TILEPIPE_LOAD_IF("u16");
}

/// (bits & mask) | set. With two constants, the compiler would take two instructions.
TILEPIPE_DEVICE std::uint32_t mask_and_set(std::uint32_t bits, std::uint32_t mask,
                                           std::uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

/// As __byte_perm(), but a selector's top bit spreads the top bit of its byte.
TILEPIPE_DEVICE std::uint32_t permute(std::uint32_t low, std::uint32_t high,
                                      std::uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

/// 16 bytes that are read only once. L2 also fetches those that follow.
TILEPIPE_DEVICE void load_once(const void* source, std::uint32_t (&words)[4]) {
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(__cvta_generic_to_global(source)));
}

/// 16 bytes, past L1. A predicate rather than a branch lets many be in flight.
TILEPIPE_DEVICE uint4 load_or_zero(const void* source, bool is_wanted) {
  uint4 piece{};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(piece.x), "+r"(piece.y), "+r"(piece.z), "+r"(piece.w)
      : "l"(__cvta_generic_to_global(source)), "r"(std::uint32_t{is_wanted})
      : "memory");
  return piece;
}

/// The same for 8 bytes, and the store to match.
TILEPIPE_DEVICE uint2 load_half_piece(const void* source, bool is_wanted) {
  uint2 half{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.cg.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(half.x), "+r"(half.y)
               : "l"(source), "r"(std::uint32_t{is_wanted})
               : "memory");
  return half;
}
TILEPIPE_DEVICE void store_half_piece(void* target, uint2 half, bool is_due) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.cg.v2.u32 [%0], {%1, %2}; }" ::"l"(
          target),
      "r"(half.x), "r"(half.y), "r"(std::uint32_t{is_due})
      : "memory");
}

/// As observe(), for four flags at a multiple of 16 bytes.
TILEPIPE_DEVICE uint4 observe_four(const std::uint32_t* flags) {
  uint4 seen;
  asm volatile("ld.acquire.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(seen.x), "=r"(seen.y), "=r"(seen.z), "=r"(seen.w)
               : "l"(__cvta_generic_to_global(flags))
               : "memory");
  return seen;
}

/// Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
TILEPIPE_DEVICE void load_matrices(std::uint32_t address, std::uint32_t (&pairs)[4],
                                   bool transpose) {
  if (transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }
}

}  // namespace tilepipe::ptx
