#include "checkpoint/packed_tensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/file_error.hpp"
#include "checkpoint/settings.hpp"
#include "core/four_bit.hpp"
#include "core/number_format.hpp"

namespace tilepipe::checkpoint {

TensorInfo PackedTensors::info(const std::string& tensor) const {
  return store_->contains(tensor) ? store_->file_of(tensor).info(tensor) : TensorInfo{};
}

Sizes PackedTensors::shape(const std::string& tensor, std::size_t rank) const {
  if (!store_->contains(tensor))
    throw FileError(store_->listing(), fmt::format("has no tensor '{}'", tensor));
  Sizes sizes = info(tensor).shape;
  const auto fits = [](std::uint64_t size) { return size > 0 && size <= Settings::kLargestSize; };
  if (sizes.size() != rank || !std::ranges::all_of(sizes, fits))
    refuse(fmt::format("a packing in which '{}' is [{}]", tensor, fmt::join(sizes, ", ")));
  return sizes;
}

void PackedTensors::require(const std::string& tensor,
                            std::initializer_list<std::string_view> dtypes,
                            const Sizes& shape) const {
  const Sizes found = this->shape(tensor, shape.size());
  const std::string dtype = info(tensor).dtype;
  if (found == shape && std::ranges::count(dtypes, dtype) > 0) return;
  refuse(fmt::format("a packing in which '{}' is {} [{}] and not {} [{}]", tensor, dtype,
                     fmt::join(found, ", "), fmt::join(dtypes, " or "), fmt::join(shape, ", ")));
}

void PackedTensors::refuse(std::string_view format) const {
  throw FileError(store_->listing(),
                  fmt::format("holds '{}' as {}, which run cannot read; bench, tune and simulate "
                              "need only the config",
                              name_, format));
}

void PackedTensors::require_finite(HostWeight& weight, DType dtype) const {
  const ConstScales scales = weight.scales_at(weight.scales.data(), weight.secondary.data());
  const std::int64_t step = traits(scales.recipe).block_columns;
  for (std::int64_t row = 0; row < weight.count * weight.rows; ++row) {
    for (std::int64_t column = 0; column < weight.columns; column += step) {
      const auto group = four_bit::group_at(scales, {row / weight.rows, row % weight.rows, column});
      for (const std::uint32_t code : {0, four_bit::kLargestCode}) {
        if (std::isfinite(to_float(dtype, from_float(dtype, group.value_of(code))))) continue;
        throw FileError(store_->listing(),
                        fmt::format("tensor '{}' has the scale {:g} in row {}, with which its "
                                    "values are not finite in {}",
                                    name_, group.scale, row, tilepipe::name(dtype)));
      }
    }
  }
}

}  // namespace tilepipe::checkpoint
