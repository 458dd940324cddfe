// The lists of accumulators for wgmma, from an array called `acc`.
//
// The instruction lists every accumulator by name. Its first three inputs are bound as outputs,
// because those are numbered first: that gives the accumulators the same numbers at every width.
#pragma once

// clang-format off
#define TILEPIPE_NAMES(width) "%3,%4,%5,%6" TILEPIPE_REST_##width(TILEPIPE_FOUR_NAMES)
#define TILEPIPE_VALUES(width)                                                                     \
  "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) TILEPIPE_REST_##width(TILEPIPE_FOUR_VALUES)
#define TILEPIPE_FOUR_NAMES(a, b, c, d) ",%" #a ",%" #b ",%" #c ",%" #d
#define TILEPIPE_FOUR_VALUES(a, b, c, d)                                                           \
  , "+f"(acc[a - 3]), "+f"(acc[b - 3]), "+f"(acc[c - 3]), "+f"(acc[d - 3])
#define TILEPIPE_REST_8(F)
#define TILEPIPE_REST_16(F) TILEPIPE_REST_8(F) F(7, 8, 9, 10)
#define TILEPIPE_REST_24(F) TILEPIPE_REST_16(F) F(11, 12, 13, 14)
#define TILEPIPE_REST_32(F) TILEPIPE_REST_24(F) F(15, 16, 17, 18)
#define TILEPIPE_REST_40(F) TILEPIPE_REST_32(F) F(19, 20, 21, 22)
#define TILEPIPE_REST_48(F) TILEPIPE_REST_40(F) F(23, 24, 25, 26)
#define TILEPIPE_REST_56(F) TILEPIPE_REST_48(F) F(27, 28, 29, 30)
#define TILEPIPE_REST_64(F) TILEPIPE_REST_56(F) F(31, 32, 33, 34)
#define TILEPIPE_REST_72(F) TILEPIPE_REST_64(F) F(35, 36, 37, 38)
#define TILEPIPE_REST_80(F) TILEPIPE_REST_72(F) F(39, 40, 41, 42)
#define TILEPIPE_REST_88(F) TILEPIPE_REST_80(F) F(43, 44, 45, 46)
#define TILEPIPE_REST_96(F) TILEPIPE_REST_88(F) F(47, 48, 49, 50)
#define TILEPIPE_REST_104(F) TILEPIPE_REST_96(F) F(51, 52, 53, 54)
#define TILEPIPE_REST_112(F) TILEPIPE_REST_104(F) F(55, 56, 57, 58)
#define TILEPIPE_REST_120(F) TILEPIPE_REST_112(F) F(59, 60, 61, 62)
#define TILEPIPE_REST_128(F) TILEPIPE_REST_120(F) F(63, 64, 65, 66)
#define TILEPIPE_REST_136(F) TILEPIPE_REST_128(F) F(67, 68, 69, 70)
#define TILEPIPE_REST_144(F) TILEPIPE_REST_136(F) F(71, 72, 73, 74)
#define TILEPIPE_REST_152(F) TILEPIPE_REST_144(F) F(75, 76, 77, 78)
#define TILEPIPE_REST_160(F) TILEPIPE_REST_152(F) F(79, 80, 81, 82)
#define TILEPIPE_REST_168(F) TILEPIPE_REST_160(F) F(83, 84, 85, 86)
#define TILEPIPE_REST_176(F) TILEPIPE_REST_168(F) F(87, 88, 89, 90)
#define TILEPIPE_REST_184(F) TILEPIPE_REST_176(F) F(91, 92, 93, 94)
#define TILEPIPE_REST_192(F) TILEPIPE_REST_184(F) F(95, 96, 97, 98)
#define TILEPIPE_REST_200(F) TILEPIPE_REST_192(F) F(99, 100, 101, 102)
#define TILEPIPE_REST_208(F) TILEPIPE_REST_200(F) F(103, 104, 105, 106)
#define TILEPIPE_REST_216(F) TILEPIPE_REST_208(F) F(107, 108, 109, 110)
#define TILEPIPE_REST_224(F) TILEPIPE_REST_216(F) F(111, 112, 113, 114)
#define TILEPIPE_REST_232(F) TILEPIPE_REST_224(F) F(115, 116, 117, 118)
#define TILEPIPE_REST_240(F) TILEPIPE_REST_232(F) F(119, 120, 121, 122)
#define TILEPIPE_REST_248(F) TILEPIPE_REST_240(F) F(123, 124, 125, 126)
#define TILEPIPE_REST_256(F) TILEPIPE_REST_248(F) F(127, 128, 129, 130)
// clang-format on
