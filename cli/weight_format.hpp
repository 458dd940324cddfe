// The values of --precision.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/quantization.hpp"

namespace tilepipe::cli {

struct WeightFormat {
  /// Of the weights unless they are quantised, and of every other tensor.
  DType dtype = DType::kBFloat16;
  std::optional<Quantization> quantization = std::nullopt;

  friend bool operator==(const WeightFormat&, const WeightFormat&) = default;
};

/// "bf16", "fp16", a recipe such as "fp8_block", or one with E5M2 such as "fp8_block:e5m2".
std::string precision_name(const WeightFormat& format);

/// The inverse, which also takes ":e4m3". A recipe gets BF16. Throws InvalidArgument.
WeightFormat parse_precision(std::string_view text);

}  // namespace tilepipe::cli
