// Conversions between FP32 and the narrower formats on a GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "kernels/ptx/basics.cuh"
#include "tilepipe/scales.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe::kernels {

/// What a tile holds once its input has missed a deadline.
TILEPIPE_DEVICE float poison() {
  return __int_as_float(0x7FFFFFFF);
}

TILEPIPE_DEVICE float widen(DType dtype, std::uint16_t bits) {
  return dtype == DType::kBFloat16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                                   : __half2float(__ushort_as_half(bits));
}

TILEPIPE_DEVICE std::uint16_t narrow(DType dtype, float value) {
  return dtype == DType::kBFloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                   : __half_as_ushort(__float2half_rn(value));
}

/// A 16-bit format that is compiled in.
template <DType kDType>
struct FixedElement {
  static TILEPIPE_DEVICE float widen(std::uint16_t bits) { return kernels::widen(kDType, bits); }
  static TILEPIPE_DEVICE std::uint32_t pack(float low, float high) {
    if constexpr (kDType == DType::kBFloat16) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
      return reinterpret_cast<const std::uint32_t&>(pair);
    } else {
      const __half2 pair = __floats2half2_rn(low, high);
      return reinterpret_cast<const std::uint32_t&>(pair);
    }
  }
  static TILEPIPE_DEVICE float2 unpack(std::uint32_t pair) {
    if constexpr (kDType == DType::kBFloat16) {
      return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
    } else {
      return __half22float2(reinterpret_cast<const __half2&>(pair));
    }
  }
};

/// One that is chosen at run time, by predicates rather than branches. It serves kernels that meet
/// 16-bit values only at their edges.
class AnyElement {
 public:
  TILEPIPE_DEVICE explicit AnyElement(DType dtype) : is_half_(dtype == DType::kFloat16 ? 1 : 0) {}

  TILEPIPE_DEVICE float widen(std::uint16_t bits) const { return unpack(bits).x; }
  TILEPIPE_DEVICE std::uint32_t pack(float low, float high) const {
    std::uint32_t pair;
    asm("{ .reg .pred half; setp.ne.u32 half, %3, 0;\n"
        "cvt.rn.bf16x2.f32 %0, %2, %1; @half cvt.rn.f16x2.f32 %0, %2, %1; }"
        : "=r"(pair)
        : "f"(low), "f"(high), "r"(is_half_));
    return pair;
  }
  TILEPIPE_DEVICE float2 unpack(std::uint32_t pair) const {
    float2 values = FixedElement<DType::kBFloat16>::unpack(pair);
    asm("{ .reg .pred half; .reg .f16 low, high; setp.ne.u32 half, %3, 0; mov.b32 {low, high}, "
        "%2;\n"
        "@half cvt.f32.f16 %0, low; @half cvt.f32.f16 %1, high; }"
        : "+f"(values.x), "+f"(values.y)
        : "r"(pair), "r"(is_half_));
    return values;
  }

 private:
  std::uint32_t is_half_;
};

/// A piece is the 16 bytes that a thread moves at once.
inline constexpr int kPieceBytes = 16;
inline constexpr int kPieceValues = kPieceBytes / sizeof(std::uint16_t);

TILEPIPE_DEVICE uint4 pack_piece(const auto& element, const float (&values)[kPieceValues]) {
  const auto pair = [&](int first) { return element.pack(values[first], values[first + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

TILEPIPE_DEVICE void add_piece(const auto& element, float (&acc)[kPieceValues], const uint4& piece,
                               float scale = 1) {
  const std::uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 values = element.unpack(pairs[i]);
    acc[2 * i] += scale * values.x;
    acc[2 * i + 1] += scale * values.y;
  }
}

/// 1 / scale, correctly rounded but for rare ties, without the call that a division hides. The
/// scale is normal, and so is its reciprocal. Infinity gives NaN.
TILEPIPE_DEVICE float reciprocal_of_scale(float scale) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(scale));
  return fmaf(estimate, fmaf(-scale, estimate, 1.0F), estimate);
}

/// The lower or upper two bytes as two FP16 values. Every code has one, NaN and infinity too.
template <Fp8Format kFormat>
TILEPIPE_DEVICE std::uint32_t expand_to_halves(std::uint32_t word, bool upper = false) {
  auto bytes = static_cast<std::uint16_t>(word);
  // Unlike a shift, this costs no instruction.
  if (upper) asm("mov.b32 {_, %0}, %1;" : "=h"(bytes) : "r"(word));
  std::uint32_t pair;
  if constexpr (kFormat == Fp8Format::kE4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  }
  return pair;
}

/// Two E4M3 bytes. Anything too large saturates.
TILEPIPE_DEVICE std::uint16_t pack_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace tilepipe::kernels
