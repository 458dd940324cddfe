// Bulk copies by the tensor memory accelerator, and the fences that order them with other accesses.
#pragma once

#include <cuda.h>
#include <cuda/ptx>

#include <cstdint>

#include "kernels/ptx/barrier.cuh"

namespace tilepipe::ptx {

/// How long L2 should keep what a load brings in.
__device__ __forceinline__ std::uint64_t cache_policy(bool evict_first) {
  std::uint64_t first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

/// A box of a two-dimensional tensor map, named by its first element.
struct Box {
  const CUtensorMap* map;
  int inner;
  int outer;
};

/// A box of an interleaved map, named by its first column and its first group of eight rows.
struct InterleavedBox {
  const CUtensorMap* map;
  int column;
  int row_group;
};

/// A box of one of the matrices of a three-dimensional map.
struct StackedBox {
  const CUtensorMap* map;
  int inner;
  int outer;
  int matrix;
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Only a hint to L2, so it is safe before the data is final.
__device__ __forceinline__ void prefetch_box(const Box& box, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(
          box.map),
      "r"(box.inner), "r"(box.outer), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const InterleavedBox& box, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, 0, 0, %2}], %3;" ::"l"(
          box.map),
      "r"(box.column), "r"(box.row_group), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const StackedBox& box, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(
          box.map),
      "r"(box.inner), "r"(box.outer), "r"(box.matrix), "l"(policy)
      : "memory");
}

// clang-format off
#define TILEPIPE_LOAD_BOX(rank, coordinates, first, second, third)                              \
  if constexpr (kShared) {                                                                      \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global"                         \
                 ".mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"              \
                 " [%0], [%1, " coordinates "], [%4], %7, %5;"                                  \
                 ::"r"(target), "l"(box.map), "r"(first), "r"(second), "r"(barrier.address()),  \
                   "l"(policy), "r"(third), "h"(receivers) : "memory");                         \
  } else {                                                                                      \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global"                         \
                 ".mbarrier::complete_tx::bytes.L2::cache_hint"                                 \
                 " [%0], [%1, " coordinates "], [%4], %5;"                                      \
                 ::"r"(target), "l"(box.map), "r"(first), "r"(second), "r"(barrier.address()),  \
                   "l"(policy), "r"(third) : "memory");                                         \
  }
// clang-format on

/// Elements out of range arrive as zeros, and count on the barrier like the others. A shared load
/// lands in each block of the cluster whose bit is set in `receivers`, and counts on its barrier.
template <bool kShared = false>
__device__ __forceinline__ void load_box(std::uint32_t target, const Box& box, Barrier& barrier,
                                         std::uint64_t policy, std::uint16_t receivers = 0) {
  TILEPIPE_LOAD_BOX("2d", "{%2, %3}", box.inner, box.outer, 0);
}

template <bool kShared>
__device__ __forceinline__ void load_box(std::uint32_t target, const InterleavedBox& box,
                                         Barrier& barrier, std::uint64_t policy,
                                         std::uint16_t receivers) {
  TILEPIPE_LOAD_BOX("4d", "{%2, 0, 0, %3}", box.column, box.row_group, 0);
}

template <bool kShared>
__device__ __forceinline__ void load_box(std::uint32_t target, const StackedBox& box,
                                         Barrier& barrier, std::uint64_t policy,
                                         std::uint16_t receivers) {
  TILEPIPE_LOAD_BOX("3d", "{%2, %3, %6}", box.inner, box.outer, box.matrix);
}

inline constexpr std::uint32_t kNoPiece = ~0U;

/// Starts copying pieces[index]. With kMayLack that may be kNoPiece, and the copy takes twice as
/// long to issue. Left to the compiler, the address would take four instructions.
template <bool kMayLack>
__device__ __forceinline__ void load_piece(std::uint32_t target, const uint4* pieces,
                                           std::uint32_t index) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 source; setp.ne.u32 p, %3, -1; mad.wide.u32 source, %2, 16, %1;\n"
      "@p cp.async.cg.shared.global [%0], [source], 16; }" ::"r"(target),
      "l"(__cvta_generic_to_global(pieces)), "r"(index), "r"(kMayLack ? index : 0)
      : "memory");
}

/// The same with zeros past the first `bytes`.
__device__ __forceinline__ void load_piece(std::uint32_t target, const uint4* pieces,
                                           std::uint32_t index, std::uint32_t bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, -1; @p cp.async.cg.shared.global [%0], [%1], 16, %3; }" ::
          "r"(target),
      "l"(__cvta_generic_to_global(pieces + index)), "r"(index), "r"(bytes)
      : "memory");
}

/// Starts copying a word, with zeros past its first `bytes`. L1 keeps its neighbours.
__device__ __forceinline__ void load_word(std::uint32_t target, const void* source,
                                          std::uint32_t bytes = 4) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target),
               "l"(__cvta_generic_to_global(source)), "r"(bytes)
               : "memory");
}

/// 16 bytes, past L1. A predicate rather than a branch lets many be in flight.
__device__ __forceinline__ uint4 load_or_zero(const void* source, bool is_wanted) {
  uint4 piece{};
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(piece.x), "+r"(piece.y), "+r"(piece.z), "+r"(piece.w)
      : "l"(__cvta_generic_to_global(source)), "r"(std::uint32_t{is_wanted})
      : "memory");
  return piece;
}

/// Keeps the barrier's phase from ending before this thread's pieces have landed.
__device__ __forceinline__ void hold_for_pieces(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

__device__ __forceinline__ void load_bytes(std::uint32_t target, const void* source,
                                           std::uint32_t bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// 16 bits, in a register of their own.
__device__ __forceinline__ std::uint32_t load_shared(std::uint32_t source) {
  std::uint32_t bits;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(source) : "memory");
  return bits;
}

__device__ __forceinline__ void store_shared(std::uint32_t target, std::uint16_t bits) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(target), "h"(bits) : "memory");
}

/// Starts a store. Elements out of range are dropped.
__device__ __forceinline__ void store_box(const Box& box, std::uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(box.map),
      "r"(box.inner), "r"(box.outer), "r"(source)
      : "memory");
}

/// Waits count groups of stores.
__device__ __forceinline__ void end_store_group() {
  cuda::ptx::cp_async_bulk_commit_group();
}

/// All but this thread's last `kPending` groups have read their shared memory. They may not have
/// reached global memory.
template <int kPending>
__device__ __forceinline__ void wait_until_stores_have_read() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

/// This thread's stores are complete, so a release can publish them.
__device__ __forceinline__ void wait_until_stores_are_done() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
}

/// Orders this thread's plain accesses to shared memory with bulk copies.
__device__ __forceinline__ void fence_shared_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders plain accesses to global memory, such as a flag's, with bulk copies.
__device__ __forceinline__ void fence_global_for_tma() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace tilepipe::ptx
