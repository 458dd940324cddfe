#include "weight_format.hpp"

#include <fmt/format.h>

#include "tilepipe/errors.hpp"

namespace tilepipe::cli {

std::string precision_name(const WeightFormat& format) {
  if (!format.quantization) return std::string(name(format.dtype));
  const auto [recipe, encoding] = *format.quantization;
  if (encoding == Fp8Format::kE4M3) return std::string(name(recipe));
  return fmt::format("{}:{}", name(recipe), name(encoding));
}

WeightFormat parse_precision(std::string_view text) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    if (text == name(dtype)) return {dtype};
  }
  try {
    const std::size_t colon = text.find(':');
    Quantization kind{parse_recipe(text.substr(0, colon))};
    if (colon != std::string_view::npos) kind.format = parse_fp8_format(text.substr(colon + 1));
    return {.quantization = kind};
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(
        fmt::format("'{}' must be bf16, fp16, RECIPE or RECIPE:FORMAT; {}", text, error.what()));
  }
}

}  // namespace tilepipe::cli
