#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/activation.hpp"
#include "core/formats.hpp"
#include "tilepipe/errors.hpp"
#include "tilepipe/options.hpp"
#include "tilepipe/parallel.hpp"
#include "tilepipe/quantize.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe {
namespace {

template <std::size_t kCount>
using Names = std::array<std::string_view, kCount>;

// Each list is in the order of its enumeration.
constexpr Names<2> kDTypes{"bf16", "fp16"};
constexpr Names<4> kSchedulers{"auto", "single_tile", "static", "dynamic"};
constexpr Names<5> kKernels{"auto", "hopper", "cublaslt", "portable", "decode"};
constexpr Names<2> kOnTimeouts{"error", "nan"};
constexpr Names<6> kStrategies{"auto",   "pipeline",         "micro_batch",
                               "tensor", "tensor_pipelined", "hybrid"};
constexpr Names<2> kFp8Formats{"e4m3", "e5m2"};

template <typename Enum, std::size_t kCount>
std::string_view name_in(const Names<kCount>& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < kCount ? names[index] : "unknown";
}

template <typename Enum, std::size_t kCount>
Enum parse_in(const Names<kCount>& names, std::string_view kind, std::string_view text) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) {
    throw InvalidArgument(
        fmt::format("{} is '{}', but must be one of: {}", kind, text, fmt::join(names, ", ")));
  }
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string_view name(DType dtype) {
  return name_in(kDTypes, dtype);
}
std::string_view name(Activation activation) {
  return name_in(kNamesOf<Activation>, activation);
}
std::string_view name(Scheduler scheduler) {
  return name_in(kSchedulers, scheduler);
}
std::string_view name(Kernel kernel) {
  return name_in(kKernels, kernel);
}
std::string_view name(OnTimeout on_timeout) {
  return name_in(kOnTimeouts, on_timeout);
}
std::string_view name(Strategy strategy) {
  return name_in(kStrategies, strategy);
}
std::string_view name(Recipe recipe) {
  return name_in(kNamesOf<Recipe>, recipe);
}
std::string_view name(Fp8Format format) {
  return name_in(kFp8Formats, format);
}

DType parse_dtype(std::string_view text) {
  return parse_in<DType>(kDTypes, "dtype", text);
}
Activation parse_activation(std::string_view text) {
  return parse_in<Activation>(kNamesOf<Activation>, "activation", text);
}
Scheduler parse_scheduler(std::string_view text) {
  return parse_in<Scheduler>(kSchedulers, "scheduler", text);
}
Kernel parse_kernel(std::string_view text) {
  return parse_in<Kernel>(kKernels, "kernel", text);
}
OnTimeout parse_on_timeout(std::string_view text) {
  return parse_in<OnTimeout>(kOnTimeouts, "on_timeout", text);
}
Strategy parse_strategy(std::string_view text) {
  return parse_in<Strategy>(kStrategies, "strategy", text);
}
Recipe parse_recipe(std::string_view text) {
  return parse_in<Recipe>(kNamesOf<Recipe>, "recipe", text);
}
Fp8Format parse_fp8_format(std::string_view text) {
  return parse_in<Fp8Format>(kFp8Formats, "format", text);
}

}  // namespace tilepipe
