// 16-bit elements for the simple kernels, which take the number format at run time.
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

}  // namespace tilepipe::kernels
