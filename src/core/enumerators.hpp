// Lists the values of an enumeration from the table that describes them. Such a table is a switch
// without a default, so the compiler finds a missing case.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <string_view>

#include "tilepipe/device/host_device.hpp"

namespace tilepipe {

/// False for a number that was cast to the enumeration. Its row of the table has no name.
template <typename Enum>
constexpr bool is_known(Enum value) {
  return traits(value).name != nullptr;
}

/// The values must count up from zero.
template <typename Enum>
inline constexpr std::size_t kCountOf = [] {
  std::size_t count = 0;
  while (is_known(static_cast<Enum>(count))) ++count;
  return count;
}();

template <typename Enum>
consteval auto enumerators() {
  std::array<Enum, kCountOf<Enum>> all{};
  for (std::size_t index = 0; index < all.size(); ++index) all[index] = static_cast<Enum>(index);
  return all;
}

/// One member of traits(value), for a kernel that learns the value at run time. This chooses among
/// constants, where traits() would load the row from global memory.
template <auto kMember, std::size_t kIndex = 0, typename Enum>
TILEPIPE_HOST_DEVICE constexpr auto trait(Enum value) {
  constexpr auto kConstant = std::invoke(kMember, traits(static_cast<Enum>(kIndex)));
  if constexpr (kIndex + 1 < kCountOf<Enum>) {
    if (value != static_cast<Enum>(kIndex)) return trait<kMember, kIndex + 1>(value);
  }
  return kConstant;
}

/// All names in order.
template <typename Enum>
inline constexpr auto kNamesOf = [] {
  std::array<std::string_view, kCountOf<Enum>> names;
  for (const Enum value : enumerators<Enum>()) names[static_cast<int>(value)] = traits(value).name;
  return names;
}();

}  // namespace tilepipe
