// The floating-point formats that files hold, and their rounding to the format of a call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tilepipe/types.hpp"

namespace tilepipe::checkpoint {

enum class StoredFloat : std::uint8_t { kBFloat16, kFloat16, kFloat32, kFloat64 };

/// The format that safetensors calls `dtype`, if weights may have it.
std::optional<StoredFloat> stored_float(std::string_view dtype);

std::size_t bytes_of(StoredFloat format);
/// One little-endian value, which needs no alignment.
double load(StoredFloat format, const char* bytes);

/// Rounds the little-endian values in `bytes`, which need no alignment, and appends them. It stops
/// at a value that is not finite in `dtype`, and returns words that follow a name: "holds nan...".
std::optional<std::string> append_rounded(StoredFloat format, std::string_view bytes, DType dtype,
                                          std::vector<std::uint16_t>& values);

}  // namespace tilepipe::checkpoint
