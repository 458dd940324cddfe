// Host conversions between FP32 and the 16-bit formats.
#pragma once

#include <cstdint>

#include "tilepipe/types.hpp"

namespace tilepipe {

/// Not a number in both formats.
inline constexpr std::uint16_t kNanBits = 0x7FFF;

float to_float(DType dtype, std::uint16_t bits);
/// Rounds to nearest, ties to even.
std::uint16_t from_float(DType dtype, float value);

}  // namespace tilepipe
