#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

#include "tilepipe/errors.hpp"

namespace tilepipe {

/// Throws InvalidArgument with the text "tilepipe.<operation>: <reason>".
template <typename... Values>
[[noreturn]] void refuse(std::string_view operation, fmt::format_string<Values...> reason,
                         Values&&... values) {
  throw InvalidArgument(fmt::format("tilepipe.{}: {}", operation,
                                    fmt::format(reason, std::forward<Values>(values)...)));
}

}  // namespace tilepipe
