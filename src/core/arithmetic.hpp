#pragma once

#include <cstdint>
#include <type_traits>

#include "tilepipe/device/host_device.hpp"

namespace tilepipe {

template <typename T>
TILEPIPE_HOST_DEVICE constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
TILEPIPE_HOST_DEVICE constexpr T round_up(T value, std::type_identity_t<T> step) {
  return ceil_div(value, step) * step;
}

/// std::min takes references, which device code cannot bind to a host constant.
template <typename T>
TILEPIPE_HOST_DEVICE constexpr T smaller(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}

/// Divides by one multiplication. A GPU takes over a hundred cycles for a plain division.
struct Divisor {
  int value = 1;
  std::uint32_t reciprocal = UINT32_MAX / value;

  /// For a dividend that is not negative.
  friend TILEPIPE_HOST_DEVICE constexpr int operator/(int dividend, const Divisor& divisor) {
    const auto estimate = static_cast<int>(
        std::uint64_t{static_cast<std::uint32_t>(dividend)} * divisor.reciprocal >> 32);
    return dividend - estimate * divisor.value >= divisor.value ? estimate + 1 : estimate;
  }
};

}  // namespace tilepipe
