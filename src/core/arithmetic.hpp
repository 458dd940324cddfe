#pragma once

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

}  // namespace tilepipe
