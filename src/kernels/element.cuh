// Conversions between FP32 and the 16-bit formats on a GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

}  // namespace tilepipe::kernels
