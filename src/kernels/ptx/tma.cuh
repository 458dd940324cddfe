// Bulk copies by the tensor memory accelerator, and the fences that order them with other accesses.
#pragma once

#include <cuda.h>
#include <cuda/ptx>

#include <cstdint>

#include "kernels/ptx/barrier.cuh"

namespace tilepipe::ptx {

/// A box of a two-dimensional tensor map, named by its first element.
struct Box {
  const CUtensorMap* map;
  int inner;
  int outer;
};

/// A box of an interleaved map, named by its first column and its first row over eight.
struct InterleavedBox {
  const CUtensorMap* map;
  int column;
  int octet;
};

/// A box of one of the matrices of a three-dimensional map.
struct StackedBox {
  const CUtensorMap* map;
  int inner;
  int outer;
  int matrix;
};

TILEPIPE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Defines these two for a type of box.
// - prefetch_box() is only a hint to L2, so it is safe before the data is final.
// - With load_box(), elements out of range arrive as zeros, and count on the barrier all the same.
//   A multicast lands in each block whose bit is set in `receivers`, and counts on its barrier.
// clang-format off
#define TILEPIPE_BOX_LOADS(Type, rank, coordinates, ...)                                           \
  TILEPIPE_DEVICE void prefetch_box(const Type& box, std::uint64_t policy) {                       \
    asm volatile("cp.async.bulk.prefetch.tensor." rank ".L2.global.L2::cache_hint"                 \
                 " [%0, " coordinates "], %1;"                                                     \
                 ::"l"(box.map), "l"(policy), __VA_ARGS__ : "memory");                             \
  }                                                                                                \
  template <bool kMulticast = false>                                                               \
  TILEPIPE_DEVICE void load_box(std::uint32_t target, const Type& box, Barrier& barrier,           \
                                std::uint64_t policy, std::uint16_t receivers = 0) {               \
    if constexpr (kMulticast) {                                                                    \
      TILEPIPE_LOAD_BOX(rank, ".multicast::cluster", coordinates, "%7, ", __VA_ARGS__);            \
    } else {                                                                                       \
      TILEPIPE_LOAD_BOX(rank, "", coordinates, "", __VA_ARGS__);                                   \
    }                                                                                              \
  }
#define TILEPIPE_LOAD_BOX(rank, multicast, coordinates, mask, ...)                                 \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" \
               multicast ".L2::cache_hint [%5], [%0, " coordinates "], [%6], " mask "%1;"          \
               ::"l"(box.map), "l"(policy), __VA_ARGS__, "r"(target), "r"(barrier.address()),      \
                 "h"(receivers) : "memory")
TILEPIPE_BOX_LOADS(Box, "2d", "{%2, %3}", "r"(box.inner), "r"(box.outer), "n"(0))
TILEPIPE_BOX_LOADS(StackedBox, "3d", "{%2, %3, %4}", "r"(box.inner), "r"(box.outer),
                   "r"(box.matrix))
TILEPIPE_BOX_LOADS(InterleavedBox, "4d", "{%2, 0, 0, %3}", "r"(box.column), "r"(box.octet), "n"(0))
// clang-format on

inline constexpr std::uint32_t kNoPiece = ~0U;

/// Starts copying pieces[index]. With kMayLack that may be kNoPiece, and the copy takes twice as
/// long to issue. Left to the compiler, the address would take four instructions.
template <bool kMayLack>
TILEPIPE_DEVICE void load_piece(std::uint32_t target, const uint4* pieces, std::uint32_t index) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 source; setp.ne.u32 p, %3, -1; mad.wide.u32 source, %2, 16, %1;\n"
      "@p cp.async.cg.shared.global [%0], [source], 16; }" ::"r"(target),
      "l"(__cvta_generic_to_global(pieces)), "r"(index), "r"(kMayLack ? index : 0)
      : "memory");
}

/// The same with zeros past the first `bytes`.
TILEPIPE_DEVICE void load_piece(std::uint32_t target, const uint4* pieces, std::uint32_t index,
                                std::uint32_t bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, -1; @p cp.async.cg.shared.global [%0], [%1], 16, %3; }" ::
          "r"(target),
      "l"(__cvta_generic_to_global(pieces + index)), "r"(index), "r"(bytes)
      : "memory");
}

/// Starts copying a word. L1 keeps its neighbours.
TILEPIPE_DEVICE void load_word(std::uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(target),
               "l"(__cvta_generic_to_global(source))
               : "memory");
}

/// Keeps the barrier's phase from ending before this thread's pieces have landed.
TILEPIPE_DEVICE void hold_for_pieces(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

TILEPIPE_DEVICE void load_bytes(std::uint32_t target, const void* source, std::uint32_t bytes,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// Asks L2 for the whole pieces of 16 among these bytes.
TILEPIPE_DEVICE void prefetch_bytes(const void* source, std::uint32_t bytes) {
  const std::size_t start = __cvta_generic_to_global(source);
  const auto skipped = static_cast<std::uint32_t>(-start % 16);
  if (bytes < skipped + 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + skipped),
               "r"((bytes - skipped) / 16 * 16)
               : "memory");
}

/// 16 bits, in a register of their own.
TILEPIPE_DEVICE std::uint32_t load_shared(std::uint32_t source) {
  std::uint32_t bits;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(source) : "memory");
  return bits;
}

TILEPIPE_DEVICE void load_shared(std::uint32_t source, std::uint32_t (&words)[2]) {
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(source)
               : "memory");
}

TILEPIPE_DEVICE void load_shared(std::uint32_t source, std::uint32_t (&words)[4]) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(source)
               : "memory");
}

TILEPIPE_DEVICE void store_shared(std::uint32_t target, std::uint16_t bits) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(target), "h"(bits) : "memory");
}

/// Starts a store. Elements out of range are dropped.
TILEPIPE_DEVICE void store_box(const Box& box, std::uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(box.map),
      "r"(box.inner), "r"(box.outer), "r"(source)
      : "memory");
}

/// Waits count groups of stores.
TILEPIPE_DEVICE void end_store_group() {
  cuda::ptx::cp_async_bulk_commit_group();
}

/// All but this thread's last `kPending` groups have read their shared memory. They may not have
/// reached global memory.
template <int kPending>
TILEPIPE_DEVICE void wait_until_stores_have_read() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

/// This thread's stores are complete, so a release can publish them.
TILEPIPE_DEVICE void wait_until_stores_are_done() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
}

/// Orders plain accesses to global memory, such as a flag's, with bulk copies.
TILEPIPE_DEVICE void fence_global_for_tma() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace tilepipe::ptx
