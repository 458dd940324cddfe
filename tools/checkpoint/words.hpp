#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace tilepipe::checkpoint {

/// Whether one of the words occurs anywhere in the name.
inline bool mentions(std::string_view name, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return name.find(word) != std::string_view::npos; });
}

}  // namespace tilepipe::checkpoint
