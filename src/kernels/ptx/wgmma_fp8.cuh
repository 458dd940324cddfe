// The forms of wgmma that quantised weights need, and their exact expansion to 16 bits.
#pragma once

#include <cstdint>

#include "kernels/ptx/wgmma.cuh"
#include "tilepipe/quantize.hpp"

namespace tilepipe::ptx {

// clang-format off
#define TILEPIPE_FP8_AS(width, format, type)                                                     \
  if constexpr (kWidth == width && kFormat == Fp8Format::format)                                 \
    asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %2, 0;\n"                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k32.f32.e4m3" type                  \
                 " {" TILEPIPE_NAMES_##width "}, %0, %1, keep, 1, 1; }"                          \
                 : "+l"(a), "+l"(b), "+r"(keep), TILEPIPE_SUMS_##width);
#define TILEPIPE_FP8(width) \
  TILEPIPE_FP8_AS(width, kE4M3, ".e4m3") TILEPIPE_FP8_AS(width, kE5M2, ".e5m2")

/// Starts sums = a * b + (keep ? sums : 0), for a of 64 x 32 in E4M3 and b of 32 x kWidth in
/// kFormat. It adds with about 14 bits, so the sums must move on to FP32 every few steps.
template <Fp8Format kFormat, int kWidth>
__device__ __forceinline__ void wgmma_fp8(float* sums, std::uint64_t a, std::uint64_t b,
                                          std::uint32_t keep) {
  static_assert(kWidth == 32 || kWidth == 64 || kWidth == 128);
  TILEPIPE_FP8(32) TILEPIPE_FP8(64) TILEPIPE_FP8(128)
}

#define TILEPIPE_HELD_AS(width, rest, dtype, type)                                               \
  if constexpr (kWidth == width && kDType == DType::dtype)                                       \
    asm volatile("{ .reg .pred keep; setp.ne.u32 keep, %2, 0;\n"                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32" type type                  \
                 " {" TILEPIPE_NAMES_##width "}, {%0, " rest "}, %1, keep, 1, 1, 0; }"           \
                 : "+r"(a[0]), "+l"(b), "+r"(keep), TILEPIPE_SUMS_##width                        \
                 : "r"(a[1]), "r"(a[2]), "r"(a[3]));
#define TILEPIPE_HELD(width, rest) \
  TILEPIPE_HELD_AS(width, rest, kBFloat16, ".bf16") TILEPIPE_HELD_AS(width, rest, kFloat16, ".f16")

/// As wgmma(), with `a` held in registers: two adjacent values of row lane / 4, the same of the row
/// 8 below, and both again 8 further along K. They must not change until it has ended.
template <DType kDType, int kWidth>
__device__ __forceinline__ void wgmma_held(float* sums, std::uint32_t (&a)[4], std::uint64_t b,
                                           std::uint32_t keep) {
  static_assert(kWidth == 16 || kWidth == 32 || kWidth == 64 || kWidth == 128);
  TILEPIPE_HELD(16, "%11, %12, %13") TILEPIPE_HELD(32, "%19, %20, %21")
  TILEPIPE_HELD(64, "%35, %36, %37") TILEPIPE_HELD(128, "%67, %68, %69")
}
// clang-format on

/// Keeps the compiler from working out a held operand after the fence that must follow it.
__device__ __forceinline__ void pin_held(std::uint32_t (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

/// The lower two bytes as two FP16 values. Every code has one, NaN and infinity too.
template <Fp8Format kFormat>
__device__ __forceinline__ std::uint32_t expand_to_halves(std::uint32_t word) {
  const auto bytes = static_cast<std::uint16_t>(word);
  std::uint32_t pair;
  if constexpr (kFormat == Fp8Format::kE4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  }
  return pair;
}

}  // namespace tilepipe::ptx
