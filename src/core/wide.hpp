// Reads and writes single values of any WideType, on the host and on a GPU.
#pragma once

#include <cstdint>

#include "core/number_format.hpp"
#include "core/scales.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace tilepipe {

TILEPIPE_HOST_DEVICE float read_wide(const void* data, WideType type, std::int64_t offset) {
  if (type == WideType::kFloat32) return static_cast<const float*>(data)[offset];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[offset];
#ifdef __CUDA_ARCH__
  return type == WideType::kBFloat16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                                     : __half2float(__ushort_as_half(bits));
#else
  return to_float(fp8::dtype_of(type), bits);
#endif
}

/// Rounds to nearest, ties to even.
TILEPIPE_HOST_DEVICE void write_wide(void* data, WideType type, std::int64_t offset, float value) {
  if (type == WideType::kFloat32) {
    static_cast<float*>(data)[offset] = value;
    return;
  }
  auto& bits = static_cast<std::uint16_t*>(data)[offset];
#ifdef __CUDA_ARCH__
  bits = type == WideType::kBFloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                     : __half_as_ushort(__float2half_rn(value));
#else
  bits = from_float(fp8::dtype_of(type), value);
#endif
}

}  // namespace tilepipe
