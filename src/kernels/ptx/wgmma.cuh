// The warpgroup matrix instruction, and moves of its fragments through shared memory.
#pragma once

#include <cstdint>

#include "tilepipe/types.hpp"

namespace tilepipe::ptx {

/// One thread's share of a 64 x 256 FP32 tile. Each 8 columns take four values: two adjacent
/// columns of row lane / 4, then the same of the row 8 below. A narrower tile uses the first ones.
using Sums = float[128];

/// Describes an operand in shared memory, made of swizzled 128-byte rows.
__device__ __forceinline__ std::uint64_t operand_descriptor(std::uint32_t address) {
  constexpr std::uint64_t kNextSquare = 8192 >> 4;  // Along N; only a transposed operand uses it.
  constexpr std::uint64_t kNextEightRows = 1024 >> 4;
  constexpr std::uint64_t kSwizzle128 = 1;
  return (address & 0x3FFFF) >> 4 | kNextSquare << 16 | kNextEightRows << 32 | kSwizzle128 << 62;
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
__device__ __forceinline__ void pin(Sums& sums) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction lists every sum by name. Its three inputs are bound as outputs, because those
// are numbered first: that gives the sums the same numbers at every width.
// clang-format off
#define TILEPIPE_NAMES_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define TILEPIPE_NAMES_32 TILEPIPE_NAMES_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define TILEPIPE_NAMES_48 TILEPIPE_NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define TILEPIPE_NAMES_64 TILEPIPE_NAMES_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define TILEPIPE_NAMES_80 TILEPIPE_NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define TILEPIPE_NAMES_96 TILEPIPE_NAMES_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define TILEPIPE_NAMES_112 TILEPIPE_NAMES_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define TILEPIPE_NAMES_128 TILEPIPE_NAMES_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define TILEPIPE_NAMES_144 TILEPIPE_NAMES_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define TILEPIPE_NAMES_160 TILEPIPE_NAMES_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define TILEPIPE_NAMES_176 TILEPIPE_NAMES_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define TILEPIPE_NAMES_192 TILEPIPE_NAMES_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define TILEPIPE_NAMES_208 TILEPIPE_NAMES_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define TILEPIPE_NAMES_224 TILEPIPE_NAMES_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define TILEPIPE_NAMES_240 TILEPIPE_NAMES_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define TILEPIPE_NAMES_256 TILEPIPE_NAMES_240 ",%123,%124,%125,%126,%127,%128,%129,%130"
#define TILEPIPE_EIGHT(i) "+f"(sums[i]),     "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                          "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define TILEPIPE_SUMS_16 TILEPIPE_EIGHT(0)
#define TILEPIPE_SUMS_32 TILEPIPE_SUMS_16, TILEPIPE_EIGHT(8)
#define TILEPIPE_SUMS_48 TILEPIPE_SUMS_32, TILEPIPE_EIGHT(16)
#define TILEPIPE_SUMS_64 TILEPIPE_SUMS_48, TILEPIPE_EIGHT(24)
#define TILEPIPE_SUMS_80 TILEPIPE_SUMS_64, TILEPIPE_EIGHT(32)
#define TILEPIPE_SUMS_96 TILEPIPE_SUMS_80, TILEPIPE_EIGHT(40)
#define TILEPIPE_SUMS_112 TILEPIPE_SUMS_96, TILEPIPE_EIGHT(48)
#define TILEPIPE_SUMS_128 TILEPIPE_SUMS_112, TILEPIPE_EIGHT(56)
#define TILEPIPE_SUMS_144 TILEPIPE_SUMS_128, TILEPIPE_EIGHT(64)
#define TILEPIPE_SUMS_160 TILEPIPE_SUMS_144, TILEPIPE_EIGHT(72)
#define TILEPIPE_SUMS_176 TILEPIPE_SUMS_160, TILEPIPE_EIGHT(80)
#define TILEPIPE_SUMS_192 TILEPIPE_SUMS_176, TILEPIPE_EIGHT(88)
#define TILEPIPE_SUMS_208 TILEPIPE_SUMS_192, TILEPIPE_EIGHT(96)
#define TILEPIPE_SUMS_224 TILEPIPE_SUMS_208, TILEPIPE_EIGHT(104)
#define TILEPIPE_SUMS_240 TILEPIPE_SUMS_224, TILEPIPE_EIGHT(112)
#define TILEPIPE_SUMS_256 TILEPIPE_SUMS_240, TILEPIPE_EIGHT(120)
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
  static_assert(kWidth % 16 == 0 && kWidth >= 16 && kWidth <= 256);
  TILEPIPE_WGMMA(16)  TILEPIPE_WGMMA(32)  TILEPIPE_WGMMA(48)  TILEPIPE_WGMMA(64)
  TILEPIPE_WGMMA(80)  TILEPIPE_WGMMA(96)  TILEPIPE_WGMMA(112) TILEPIPE_WGMMA(128)
  TILEPIPE_WGMMA(144) TILEPIPE_WGMMA(160) TILEPIPE_WGMMA(176) TILEPIPE_WGMMA(192)
  TILEPIPE_WGMMA(208) TILEPIPE_WGMMA(224) TILEPIPE_WGMMA(240) TILEPIPE_WGMMA(256)
}
// clang-format on

/// Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void store_matrices(std::uint32_t address,
                                               const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

__device__ __forceinline__ void load_matrices(std::uint32_t address, std::uint32_t (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

}  // namespace tilepipe::ptx
