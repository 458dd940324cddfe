#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "tilepipe/errors.hpp"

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

inline CLI::Validator positive_seconds() {
  const auto find_flaw = [](const std::string& text) -> std::string {
    double value = 0;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, value).ptr == end && std::isfinite(value) && value > 0)
      return {};
    return fmt::format("'{}' must be a positive number of seconds", text);
  };
  return {find_flaw, ""};
}

/// Accepts what `parse` does, so that an unknown name fails like any flag that cannot be parsed.
inline CLI::Validator parsed_by(const std::function<void(std::string_view)>& parse) {
  const auto find_flaw = [parse](const std::string& text) -> std::string {
    try {
      parse(text);
      return {};
    } catch (const InvalidArgument& error) {
      return error.what();
    }
  };
  return {find_flaw, "NAME"};
}

/// A flag whose value is a name, which `parse` turns into `target`. That must outlive the parsing.
template <typename Value, typename Parse>
CLI::Option* add_named_option(CLI::App& verb, const std::string& flag, Value& target, Parse parse,
                              const std::string& description) {
  const auto store = [&target, parse](const std::string& text) { target = parse(text); };
  return verb.add_option_function<std::string>(flag, store, description)->check(parsed_by(parse));
}

/// Makes a flag with a vector take a comma-separated list, or else one value.
inline CLI::Option* takes_list(CLI::Option* flag, bool is_list) {
  return is_list ? flag->delimiter(',') : flag->expected(1)->allow_extra_args(false);
}

}  // namespace tilepipe::cli
