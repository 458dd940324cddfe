#pragma once

#include <optional>

#include "core/chain.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe {

/// A kind of quantised weight.
struct Quantization {
  Recipe recipe = Recipe::kFp8Block;
  Fp8Format format = Fp8Format::kE4M3;

  friend bool operator==(const Quantization&, const Quantization&) = default;
};

inline MainLoop main_loop_of(const std::optional<Quantization>& kind) {
  return kind ? traits(kind->recipe).main_loop : MainLoop::k16Bit;
}

inline WideType wide_type(DType dtype) {
  return dtype == DType::kBFloat16 ? WideType::kBFloat16 : WideType::kFloat16;
}

/// They throw InvalidArgument.
void validate(const QuantizeArguments& arguments);
void validate(const DequantizeArguments& arguments);

}  // namespace tilepipe
