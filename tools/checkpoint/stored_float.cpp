#include "checkpoint/stored_float.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "core/number_format.hpp"

namespace tilepipe::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename Value>
Value load(const char* bytes) {
  Value value{};
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

}  // namespace

std::optional<StoredFloat> stored_float(std::string_view dtype) {
  if (dtype == "BF16") return StoredFloat::kBFloat16;
  if (dtype == "F16") return StoredFloat::kFloat16;
  if (dtype == "F32") return StoredFloat::kFloat32;
  return std::nullopt;
}

double load(StoredFloat format, const char* bytes) {
  if (format == StoredFloat::kFloat64) return load<double>(bytes);
  if (format == StoredFloat::kFloat32) return load<float>(bytes);
  const DType dtype = format == StoredFloat::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  return to_float(dtype, load<std::uint16_t>(bytes));
}

std::size_t bytes_of(StoredFloat format) {
  if (format == StoredFloat::kFloat64) return sizeof(double);
  return format == StoredFloat::kFloat32 ? sizeof(float) : sizeof(std::uint16_t);
}

std::optional<std::string> append_rounded(StoredFloat format, std::string_view bytes, DType dtype,
                                          std::vector<std::uint16_t>& values) {
  const bool to_half = dtype == DType::kFloat16;
  const bool exact = format == (to_half ? StoredFloat::kFloat16 : StoredFloat::kBFloat16);
  const std::uint16_t exponent_bits = to_half ? 0x7C00 : 0x7F80;
  const std::size_t step = bytes_of(format);
  for (std::size_t offset = 0; offset + step <= bytes.size(); offset += step) {
    const char* stored = &bytes[offset];
    const std::uint16_t bits = exact ? load<std::uint16_t>(stored)
                                     : from_float(dtype, static_cast<float>(load(format, stored)));
    if ((bits & exponent_bits) == exponent_bits) {
      const double value = load(format, stored);
      return fmt::format("holds {:g} at element {}, which is {}", value, values.size(),
                         std::isfinite(value) ? fmt::format("too large for {}", name(dtype))
                                              : "not a finite number");
    }
    values.push_back(bits);
  }
  return std::nullopt;
}

}  // namespace tilepipe::checkpoint
