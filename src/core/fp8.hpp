// Conversions between FP32 and the 8-bit formats, and the rules that choose a scale. The host and a
// GPU give the same bits, as long as neither flushes subnormal numbers to zero.
#pragma once

#include <bit>
#include <cstdint>

#include "tilepipe/device/host_device.hpp"
#include "tilepipe/quantize.hpp"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace tilepipe::fp8 {

inline constexpr std::uint8_t kNanCode = 0x7F;  ///< In both formats.
inline constexpr std::uint8_t kNanScaleByte = 255;
inline constexpr std::uint32_t kFloatInfinityBits = 0x7F800000;
inline constexpr std::uint32_t kFloatNanBits = 0x7FC00000;
/// The least FP32 scale. It and its reciprocal are normal, so a block of zeros needs no 0 / 0.
inline constexpr float kLeastScale = 0x1p-126F;

TILEPIPE_HOST_DEVICE std::uint32_t bits_of(float value) {
  return std::bit_cast<std::uint32_t>(value);
}

TILEPIPE_HOST_DEVICE float float_of(std::uint32_t bits) {
  return std::bit_cast<float>(bits);
}

/// Magnitudes compare as these integers do, with NaN above infinity. fmaxf would drop NaN.
TILEPIPE_HOST_DEVICE std::uint32_t magnitude_bits(float value) {
  return bits_of(value) & 0x7FFFFFFF;
}

struct Encoding {
  std::uint32_t mantissa_bits;
  std::uint32_t bias;
  std::uint32_t largest_code;
  float largest;
  float least_subnormal;
};

TILEPIPE_HOST_DEVICE constexpr Encoding encoding_of(Fp8Format format) {
  return format == Fp8Format::kE4M3 ? Encoding{3, 7, 0x7E, 448.0F, 0x1p-9F}
                                    : Encoding{2, 15, 0x7B, 57344.0F, 0x1p-16F};
}

/// Rounds to nearest, ties to even. Anything too large, infinity too, becomes the largest number.
TILEPIPE_HOST_DEVICE std::uint8_t encode(Fp8Format format, float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE,
                               format == Fp8Format::kE4M3 ? __NV_E4M3 : __NV_E5M2);
#else
  const Encoding encoding = encoding_of(format);
  const std::uint32_t magnitude = magnitude_bits(value);
  if (magnitude > kFloatInfinityBits) return kNanCode;
  const std::uint32_t rebias = (127 - encoding.bias) << 23;
  std::uint32_t code = encoding.largest_code;
  if (magnitude < rebias + (1U << 23)) {
    // The last bit of this sum is worth the least subnormal, so the addition does the rounding.
    const float anchor = encoding.least_subnormal * 0x1p23F;
    code = bits_of(float_of(magnitude) + anchor) - bits_of(anchor);
  } else if (magnitude < bits_of(encoding.largest)) {
    const std::uint32_t dropped = 23 - encoding.mantissa_bits;
    const std::uint32_t is_odd = magnitude >> dropped & 1;
    code = (magnitude - rebias + (1U << (dropped - 1)) - 1 + is_odd) >> dropped;
  }
  return static_cast<std::uint8_t>((bits_of(value) >> 24 & 0x80) | code);
#endif
}

/// Exact.
TILEPIPE_HOST_DEVICE float decode(Fp8Format format, std::uint8_t byte) {
  const Encoding encoding = encoding_of(format);
  const std::uint32_t code = byte & 0x7FU;
  std::uint32_t magnitude = (code << (23 - encoding.mantissa_bits)) + ((127 - encoding.bias) << 23);
  if (code >> encoding.mantissa_bits == 0) {
    magnitude = bits_of(static_cast<float>(code) * encoding.least_subnormal);
  } else if (code > encoding.largest_code) {
    magnitude = code == 0x7C ? kFloatInfinityBits : kFloatNanBits;  // Only E5M2 gets here with 7C.
  }
  return float_of((byte & 0x80U) << 24 | magnitude);
}

/// 2^(byte - 127). A shift alone would give zero for 0, and infinity for 255.
TILEPIPE_HOST_DEVICE float decode_e8m0(std::uint8_t byte) {
  if (byte == kNanScaleByte) return float_of(kFloatNanBits);
  return float_of(byte == 0 ? 1U << 22 : std::uint32_t{byte} << 23);
}

/// The least power of two that brings a block, whose largest magnitude_bits() is `peak`, down to
/// `largest`. It comes from the bits because log2 errs next to a boundary.
TILEPIPE_HOST_DEVICE std::uint8_t e8m0_scale(float largest, std::uint32_t peak) {
  if (peak >= kFloatInfinityBits) return peak == kFloatInfinityBits ? 254 : kNanScaleByte;
  const std::uint32_t fits_least_scale = bits_of(largest) - (127U << 23);
  if (peak <= fits_least_scale) return 0;
  return static_cast<std::uint8_t>((peak - fits_least_scale + (1U << 23) - 1) >> 23);
}

/// Multiplying by this divides by the scale exactly.
TILEPIPE_HOST_DEVICE float e8m0_reciprocal(std::uint8_t byte) {
  return decode_e8m0(byte == kNanScaleByte ? byte : static_cast<std::uint8_t>(254 - byte));
}

/// What a value adds to the peak of a block with an FP32 scale. Such a block may be a whole
/// tensor, so NaN and infinity are left out and spoil nothing but themselves.
TILEPIPE_HOST_DEVICE std::uint32_t finite_magnitude_bits(float value) {
  const std::uint32_t magnitude = magnitude_bits(value);
  return magnitude < kFloatInfinityBits ? magnitude : 0;
}

/// Maps `peak` to the format's largest number. It never falls as the peak rises, so a block's
/// scale is the largest of its parts' scales.
TILEPIPE_HOST_DEVICE float float_scale(Fp8Format format, std::uint32_t peak) {
  const float scale = float_of(peak) / encoding_of(format).largest;
  return scale < kLeastScale ? kLeastScale : scale;
}

/// The scale of some of a token's activations, each of which becomes encode(kE4M3, value * (1 /
/// scale)). `peak` is the fmaxf of their magnitudes: NaN is left out, and infinity makes all NaN.
TILEPIPE_HOST_DEVICE float token_scale(float peak) {
  const float scale = peak * (1.0F / 448);
  return scale < kLeastScale ? kLeastScale : scale;
}

}  // namespace tilepipe::fp8
