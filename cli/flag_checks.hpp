#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdint>
#include <string>

namespace tilepipe::cli {

/// Accepts a decimal integer in [least, most]. CLI11 alone would read "010" as eight.
inline CLI::Validator integer_from(std::int64_t least, std::int64_t most) {
  const auto find_flaw = [least, most](const std::string& text) -> std::string {
    std::int64_t value = 0;
    std::from_chars(text.data(), text.data() + text.size(), value);
    if (text == std::to_string(value) && least <= value && value <= most) return {};
    return fmt::format("'{}' must be a whole number from {} to {}, without leading zeros", text,
                       least, most);
  };
  return {find_flaw, ""};
}

}  // namespace tilepipe::cli
