// The warpgroup matrix instruction, and moves of its fragments through shared memory.
#pragma once

#include <cstdint>

#include "kernels/ptx/wgmma_sums.cuh"
#include "tilepipe/types.hpp"

namespace tilepipe::ptx {

/// One thread's share of a 64 x 256 FP32 tile. Each 8 columns take four values: two adjacent
/// columns of row lane / 4, then the same of the row 8 below. A narrower tile uses the first ones.
using Sums = float[128];

/// The half of an operand's descriptor that holds its place in shared memory, in units of 16 bytes.
/// Adding to it moves the operand.
__device__ __forceinline__ std::uint32_t operand_place(std::uint32_t address) {
  constexpr std::uint32_t kNextSquare = 8192 >> 4;  // Along N; only a transposed operand uses it.
  return (address & 0x3FFFF) >> 4 | kNextSquare << 16;
}

/// Describes an operand made of swizzled 128-byte rows.
__device__ __forceinline__ std::uint64_t operand_descriptor(std::uint32_t place) {
  constexpr std::uint64_t kNextEightRows = 1024 >> 4;
  constexpr std::uint64_t kSwizzle128 = 1;
  return place | kNextEightRows << 32 | kSwizzle128 << 62;
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` committed groups are still running.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of the sums across a wait.
template <int kCount = 128>
__device__ __forceinline__ void pin(float* sums) {
  static_assert(kCount % 8 == 0);
  if constexpr (kCount % 64 == 0) {
#pragma unroll
    for (int i = 0; i < kCount / 64; ++i, sums += 64)
      asm volatile("" : TILEPIPE_SUMS_128::"memory");
  } else {
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i, sums += 8) asm volatile("" : TILEPIPE_SUMS_16::"memory");
  }
}

// clang-format off
#define TILEPIPE_WGMMA_AS(width, dtype, type, transposed)                                    \
  if constexpr (kWidth == width && kDType == DType::dtype && kTransposed == transposed)      \
    asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %2, 0;\n"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32" type type              \
                 " {" TILEPIPE_NAMES_##width "}, %0, %1, keep, 1, 1, 0, " #transposed "; }"  \
                 : "+l"(a), "+l"(b), "+r"(keep), TILEPIPE_SUMS_##width);
#define TILEPIPE_WGMMA(width)                                                                \
  TILEPIPE_WGMMA_AS(width, kBFloat16, ".bf16", 0) TILEPIPE_WGMMA_AS(width, kFloat16, ".f16", 0) \
  TILEPIPE_WGMMA_AS(width, kBFloat16, ".bf16", 1) TILEPIPE_WGMMA_AS(width, kFloat16, ".f16", 1)

/// Starts sums = a * b + (keep ? sums : 0), for a of 64 x 16 and b of 16 x kWidth.
template <DType kDType, int kWidth, bool kTransposed>
__device__ __forceinline__ void wgmma(Sums& sums, std::uint64_t a, std::uint64_t b,
                                      std::uint32_t keep) {
  static_assert(kWidth % 8 == 0 && kWidth >= 8 && kWidth <= 256);
  TILEPIPE_WGMMA(8)   TILEPIPE_WGMMA(16)  TILEPIPE_WGMMA(24)  TILEPIPE_WGMMA(32)
  TILEPIPE_WGMMA(40)  TILEPIPE_WGMMA(48)  TILEPIPE_WGMMA(56)  TILEPIPE_WGMMA(64)
  TILEPIPE_WGMMA(72)  TILEPIPE_WGMMA(80)  TILEPIPE_WGMMA(88)  TILEPIPE_WGMMA(96)
  TILEPIPE_WGMMA(104) TILEPIPE_WGMMA(112) TILEPIPE_WGMMA(120) TILEPIPE_WGMMA(128)
  TILEPIPE_WGMMA(136) TILEPIPE_WGMMA(144) TILEPIPE_WGMMA(152) TILEPIPE_WGMMA(160)
  TILEPIPE_WGMMA(168) TILEPIPE_WGMMA(176) TILEPIPE_WGMMA(184) TILEPIPE_WGMMA(192)
  TILEPIPE_WGMMA(200) TILEPIPE_WGMMA(208) TILEPIPE_WGMMA(216) TILEPIPE_WGMMA(224)
  TILEPIPE_WGMMA(232) TILEPIPE_WGMMA(240) TILEPIPE_WGMMA(248) TILEPIPE_WGMMA(256)
}
// clang-format on

/// Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void store_matrices(std::uint32_t address,
                                               const std::uint32_t (&pairs)[4], bool transpose) {
  asm volatile(
      "{ .reg .pred turn; setp.ne.u32 turn, %5, 0;\n"
      "@turn stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};\n"
      "@!turn stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(address),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(std::uint32_t{transpose})
      : "memory");
}

__device__ __forceinline__ void load_matrices(std::uint32_t address, std::uint32_t (&pairs)[4],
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
