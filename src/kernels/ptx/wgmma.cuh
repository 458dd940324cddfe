// The warpgroup matrix instruction, and moves of its fragments through shared memory.
#pragma once

#include <cstdint>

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
__device__ __forceinline__ void pin(Sums& sums) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction lists every sum by name. Its three inputs are bound as outputs, because those
// are numbered first: that gives the sums the same numbers at every width.
// clang-format off
#define TILEPIPE_NAMES_8 "%3,%4,%5,%6"
#define TILEPIPE_NAMES_16 TILEPIPE_NAMES_8 ",%7,%8,%9,%10"
#define TILEPIPE_NAMES_24 TILEPIPE_NAMES_16 ",%11,%12,%13,%14"
#define TILEPIPE_NAMES_32 TILEPIPE_NAMES_24 ",%15,%16,%17,%18"
#define TILEPIPE_NAMES_40 TILEPIPE_NAMES_32 ",%19,%20,%21,%22"
#define TILEPIPE_NAMES_48 TILEPIPE_NAMES_40 ",%23,%24,%25,%26"
#define TILEPIPE_NAMES_56 TILEPIPE_NAMES_48 ",%27,%28,%29,%30"
#define TILEPIPE_NAMES_64 TILEPIPE_NAMES_56 ",%31,%32,%33,%34"
#define TILEPIPE_NAMES_72 TILEPIPE_NAMES_64 ",%35,%36,%37,%38"
#define TILEPIPE_NAMES_80 TILEPIPE_NAMES_72 ",%39,%40,%41,%42"
#define TILEPIPE_NAMES_88 TILEPIPE_NAMES_80 ",%43,%44,%45,%46"
#define TILEPIPE_NAMES_96 TILEPIPE_NAMES_88 ",%47,%48,%49,%50"
#define TILEPIPE_NAMES_104 TILEPIPE_NAMES_96 ",%51,%52,%53,%54"
#define TILEPIPE_NAMES_112 TILEPIPE_NAMES_104 ",%55,%56,%57,%58"
#define TILEPIPE_NAMES_120 TILEPIPE_NAMES_112 ",%59,%60,%61,%62"
#define TILEPIPE_NAMES_128 TILEPIPE_NAMES_120 ",%63,%64,%65,%66"
#define TILEPIPE_NAMES_136 TILEPIPE_NAMES_128 ",%67,%68,%69,%70"
#define TILEPIPE_NAMES_144 TILEPIPE_NAMES_136 ",%71,%72,%73,%74"
#define TILEPIPE_NAMES_152 TILEPIPE_NAMES_144 ",%75,%76,%77,%78"
#define TILEPIPE_NAMES_160 TILEPIPE_NAMES_152 ",%79,%80,%81,%82"
#define TILEPIPE_NAMES_168 TILEPIPE_NAMES_160 ",%83,%84,%85,%86"
#define TILEPIPE_NAMES_176 TILEPIPE_NAMES_168 ",%87,%88,%89,%90"
#define TILEPIPE_NAMES_184 TILEPIPE_NAMES_176 ",%91,%92,%93,%94"
#define TILEPIPE_NAMES_192 TILEPIPE_NAMES_184 ",%95,%96,%97,%98"
#define TILEPIPE_NAMES_200 TILEPIPE_NAMES_192 ",%99,%100,%101,%102"
#define TILEPIPE_NAMES_208 TILEPIPE_NAMES_200 ",%103,%104,%105,%106"
#define TILEPIPE_NAMES_216 TILEPIPE_NAMES_208 ",%107,%108,%109,%110"
#define TILEPIPE_NAMES_224 TILEPIPE_NAMES_216 ",%111,%112,%113,%114"
#define TILEPIPE_NAMES_232 TILEPIPE_NAMES_224 ",%115,%116,%117,%118"
#define TILEPIPE_NAMES_240 TILEPIPE_NAMES_232 ",%119,%120,%121,%122"
#define TILEPIPE_NAMES_248 TILEPIPE_NAMES_240 ",%123,%124,%125,%126"
#define TILEPIPE_NAMES_256 TILEPIPE_NAMES_248 ",%127,%128,%129,%130"
#define TILEPIPE_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TILEPIPE_SUMS_8 TILEPIPE_FOUR(0)
#define TILEPIPE_SUMS_16 TILEPIPE_SUMS_8, TILEPIPE_FOUR(4)
#define TILEPIPE_SUMS_24 TILEPIPE_SUMS_16, TILEPIPE_FOUR(8)
#define TILEPIPE_SUMS_32 TILEPIPE_SUMS_24, TILEPIPE_FOUR(12)
#define TILEPIPE_SUMS_40 TILEPIPE_SUMS_32, TILEPIPE_FOUR(16)
#define TILEPIPE_SUMS_48 TILEPIPE_SUMS_40, TILEPIPE_FOUR(20)
#define TILEPIPE_SUMS_56 TILEPIPE_SUMS_48, TILEPIPE_FOUR(24)
#define TILEPIPE_SUMS_64 TILEPIPE_SUMS_56, TILEPIPE_FOUR(28)
#define TILEPIPE_SUMS_72 TILEPIPE_SUMS_64, TILEPIPE_FOUR(32)
#define TILEPIPE_SUMS_80 TILEPIPE_SUMS_72, TILEPIPE_FOUR(36)
#define TILEPIPE_SUMS_88 TILEPIPE_SUMS_80, TILEPIPE_FOUR(40)
#define TILEPIPE_SUMS_96 TILEPIPE_SUMS_88, TILEPIPE_FOUR(44)
#define TILEPIPE_SUMS_104 TILEPIPE_SUMS_96, TILEPIPE_FOUR(48)
#define TILEPIPE_SUMS_112 TILEPIPE_SUMS_104, TILEPIPE_FOUR(52)
#define TILEPIPE_SUMS_120 TILEPIPE_SUMS_112, TILEPIPE_FOUR(56)
#define TILEPIPE_SUMS_128 TILEPIPE_SUMS_120, TILEPIPE_FOUR(60)
#define TILEPIPE_SUMS_136 TILEPIPE_SUMS_128, TILEPIPE_FOUR(64)
#define TILEPIPE_SUMS_144 TILEPIPE_SUMS_136, TILEPIPE_FOUR(68)
#define TILEPIPE_SUMS_152 TILEPIPE_SUMS_144, TILEPIPE_FOUR(72)
#define TILEPIPE_SUMS_160 TILEPIPE_SUMS_152, TILEPIPE_FOUR(76)
#define TILEPIPE_SUMS_168 TILEPIPE_SUMS_160, TILEPIPE_FOUR(80)
#define TILEPIPE_SUMS_176 TILEPIPE_SUMS_168, TILEPIPE_FOUR(84)
#define TILEPIPE_SUMS_184 TILEPIPE_SUMS_176, TILEPIPE_FOUR(88)
#define TILEPIPE_SUMS_192 TILEPIPE_SUMS_184, TILEPIPE_FOUR(92)
#define TILEPIPE_SUMS_200 TILEPIPE_SUMS_192, TILEPIPE_FOUR(96)
#define TILEPIPE_SUMS_208 TILEPIPE_SUMS_200, TILEPIPE_FOUR(100)
#define TILEPIPE_SUMS_216 TILEPIPE_SUMS_208, TILEPIPE_FOUR(104)
#define TILEPIPE_SUMS_224 TILEPIPE_SUMS_216, TILEPIPE_FOUR(108)
#define TILEPIPE_SUMS_232 TILEPIPE_SUMS_224, TILEPIPE_FOUR(112)
#define TILEPIPE_SUMS_240 TILEPIPE_SUMS_232, TILEPIPE_FOUR(116)
#define TILEPIPE_SUMS_248 TILEPIPE_SUMS_240, TILEPIPE_FOUR(120)
#define TILEPIPE_SUMS_256 TILEPIPE_SUMS_248, TILEPIPE_FOUR(124)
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
