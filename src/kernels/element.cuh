// Conversions between FP32 and the narrower formats on a GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "tilepipe/types.hpp"

namespace tilepipe::kernels {

__device__ __forceinline__ float widen(DType dtype, std::uint16_t bits) {
  return dtype == DType::kBFloat16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                                   : __half2float(__ushort_as_half(bits));
}

__device__ __forceinline__ std::uint16_t narrow(DType dtype, float value) {
  return dtype == DType::kBFloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                   : __half_as_ushort(__float2half_rn(value));
}

template <DType kDType>
__device__ __forceinline__ std::uint32_t pack(float low, float high) {
  if constexpr (kDType == DType::kBFloat16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

template <DType kDType>
__device__ __forceinline__ float2 unpack(std::uint32_t pair) {
  if constexpr (kDType == DType::kBFloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

/// A 16-bit format that is compiled in.
template <DType kFixed>
struct FixedElement {
  static constexpr DType kDType = kFixed;

  __device__ __forceinline__ explicit FixedElement(DType /*dtype*/) {}

  [[nodiscard]] __device__ __forceinline__ float widen(std::uint16_t bits) const {
    return kernels::widen(kDType, bits);
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t pack(float low, float high) const {
    return kernels::pack<kDType>(low, high);
  }
  [[nodiscard]] __device__ __forceinline__ float2 unpack(std::uint32_t pair) const {
    return kernels::unpack<kDType>(pair);
  }
};

/// One that is chosen at run time, by predicates rather than branches. It serves kernels that meet
/// 16-bit values only at their edges.
class AnyElement {
 public:
  __device__ __forceinline__ explicit AnyElement(DType dtype)
      : is_half_(dtype == DType::kFloat16 ? 1 : 0) {}

  [[nodiscard]] __device__ __forceinline__ float widen(std::uint16_t bits) const {
    return unpack(bits).x;
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t pack(float low, float high) const {
    std::uint32_t pair;
    asm("{ .reg .pred half; setp.ne.u32 half, %3, 0;\n"
        "cvt.rn.bf16x2.f32 %0, %2, %1; @half cvt.rn.f16x2.f32 %0, %2, %1; }"
        : "=r"(pair)
        : "f"(low), "f"(high), "r"(is_half_));
    return pair;
  }
  [[nodiscard]] __device__ __forceinline__ float2 unpack(std::uint32_t pair) const {
    float2 values = kernels::unpack<DType::kBFloat16>(pair);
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

/// 1 / scale, correctly rounded but for rare ties, without the call that a division hides. The
/// scale is normal, and so is its reciprocal. Infinity gives NaN.
__device__ __forceinline__ float reciprocal_of_scale(float scale) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(scale));
  return fmaf(estimate, fmaf(-scale, estimate, 1.0F), estimate);
}

/// Two E4M3 bytes. Anything too large saturates.
__device__ __forceinline__ std::uint16_t pack_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace tilepipe::kernels
