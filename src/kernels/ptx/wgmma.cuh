// The warpgroup matrix instruction, and moves of its fragments through shared memory.
#pragma once

#include <cstdint>

#include "kernels/ptx/basics.cuh"
#include "kernels/ptx/wgmma_operands.cuh"
#include "tilepipe/scales.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe::ptx {

/// One thread's share of a 64 x 256 FP32 tile. Each 8 columns are a fragment of four values: two
/// adjacent columns of row lane / 4, then the same of the row 8 below. A narrower tile uses the
/// first.
using Accumulators = float[128];

/// The half of an operand's descriptor that holds its place in shared memory, in units of 16 bytes.
/// Adding to it moves the operand.
TILEPIPE_DEVICE std::uint32_t operand_place(std::uint32_t address) {
  constexpr std::uint32_t kNextSquare = 8192 >> 4;  // Along N; only a transposed operand uses it.
  return (address & 0x3FFFF) >> 4 | kNextSquare << 16;
}

/// Describes an operand made of swizzled 128-byte rows.
TILEPIPE_DEVICE std::uint64_t operand_descriptor(std::uint32_t place) {
  constexpr std::uint64_t kNextEightRows = 1024 >> 4;
  constexpr std::uint64_t kSwizzle128 = 1;
  return place | kNextEightRows << 32 | kSwizzle128 << 62;
}

TILEPIPE_DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

TILEPIPE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` committed groups are still running.
template <int kPending>
TILEPIPE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of the accumulators across a wait.
template <int kCount = 128>
TILEPIPE_DEVICE void pin(float* acc) {
  static_assert(kCount == 4 || kCount % 8 == 0);
  if constexpr (kCount == 4) {
    asm volatile("" : TILEPIPE_VALUES(8)::"memory");
  } else if constexpr (kCount % 64 == 0) {
#pragma unroll
    for (int i = 0; i < kCount / 64; ++i, acc += 64)
      asm volatile("" : TILEPIPE_VALUES(128)::"memory");
  } else {
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i, acc += 8) asm volatile("" : TILEPIPE_VALUES(16)::"memory");
  }
}

// clang-format off
#define TILEPIPE_ASM_IF(test, width, types, operands, a, ...)                                      \
  if constexpr (kWidth == width && test)                                                           \
    asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %2, 0;\n"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #width types                                  \
                 " {" TILEPIPE_NAMES(width) "}, " operands "; }"                                   \
                 : a, "+l"(b), "+r"(keep), TILEPIPE_VALUES(width) : __VA_ARGS__);
#define TILEPIPE_16_BIT_IF(test, width, ...)                                                       \
  TILEPIPE_ASM_IF(test && kDType == DType::kBFloat16, width, "k16.f32.bf16.bf16", __VA_ARGS__)     \
  TILEPIPE_ASM_IF(test && kDType == DType::kFloat16, width, "k16.f32.f16.f16", __VA_ARGS__)
#define TILEPIPE_WGMMA(width)                                                                      \
  TILEPIPE_16_BIT_IF(!kTransposed, width, "%0, %1, keep, 1, 1, 0, 0", "+l"(a))                     \
  TILEPIPE_16_BIT_IF(kTransposed, width, "%0, %1, keep, 1, 1, 0, 1", "+l"(a))
#define TILEPIPE_HELD(width, rest)                                                                 \
  TILEPIPE_16_BIT_IF(true, width, "{%0, " rest "}, %1, keep, 1, 1, 0", "+r"(a[0]),                 \
                     "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define TILEPIPE_FP8_AS(format, type, width)                                                       \
  TILEPIPE_ASM_IF(kFormat == format, width, "k32.f32.e4m3." type, "%0, %1, keep, 1, 1", "+l"(a))
#define TILEPIPE_FP8(width)                                                                        \
  TILEPIPE_FP8_AS(Fp8Format::kE4M3, "e4m3", width) TILEPIPE_FP8_AS(Fp8Format::kE5M2, "e5m2", width)

/// Starts acc = a * b + (keep ? acc : 0), for a of 64 x 16 and b of 16 x kWidth.
template <DType kDType, int kWidth, bool kTransposed>
TILEPIPE_DEVICE void wgmma(float* acc, std::uint64_t a, std::uint64_t b, std::uint32_t keep) {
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

/// Starts acc = a * b + (keep ? acc : 0), for a of 64 x 32 in E4M3 and b of 32 x kWidth in
/// kFormat. It adds with about 14 bits, so the result must move on to FP32 every few steps.
template <Fp8Format kFormat, int kWidth>
TILEPIPE_DEVICE void wgmma_fp8(float* acc, std::uint64_t a, std::uint64_t b, std::uint32_t keep) {
  static_assert(kWidth == 32 || kWidth == 64 || kWidth == 128);
  TILEPIPE_FP8(32) TILEPIPE_FP8(64) TILEPIPE_FP8(128)
}

/// As wgmma(), with `a` held in registers: two adjacent values of row lane / 4, the same of the row
/// 8 below, and both again 8 further along K. They must not change until it has ended.
template <DType kDType, int kWidth>
TILEPIPE_DEVICE void wgmma_held(float* acc, std::uint32_t (&a)[4], std::uint64_t b,
                                std::uint32_t keep) {
  static_assert(kWidth == 8 || kWidth == 16 || kWidth == 32 || kWidth == 64 || kWidth == 96 ||
                kWidth == 128 || kWidth == 176 || kWidth == 208);
  TILEPIPE_HELD(8, "%7, %8, %9")
  TILEPIPE_HELD(16, "%11, %12, %13") TILEPIPE_HELD(32, "%19, %20, %21")
  TILEPIPE_HELD(64, "%35, %36, %37") TILEPIPE_HELD(96, "%51, %52, %53")
  TILEPIPE_HELD(128, "%67, %68, %69") TILEPIPE_HELD(176, "%91, %92, %93")
  TILEPIPE_HELD(208, "%107, %108, %109")
}
// clang-format on

/// Keeps the compiler from working out a held operand after the fence that must follow it.
TILEPIPE_DEVICE void pin_held(std::uint32_t (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

/// The reverse of load_matrices().
TILEPIPE_DEVICE void store_matrices(std::uint32_t address, const std::uint32_t (&pairs)[4],
                                    bool transpose) {
  asm volatile(
      "{ .reg .pred turn; setp.ne.u32 turn, %5, 0;\n"
      "@turn stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};\n"
      "@!turn stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(address),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(std::uint32_t{transpose})
      : "memory");
}

}  // namespace tilepipe::ptx
