#include "checkpoint/fp8_weight.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>

#include "checkpoint/file_error.hpp"
#include "checkpoint/stored_float.hpp"
#include "checkpoint/stored_weight.hpp"
#include "core/number_format.hpp"
#include "core/scales.hpp"

namespace tilepipe::checkpoint {
namespace {

/// Each multiplies the weight, the one called "_inv" too.
std::vector<std::string> scale_names(const std::string& name) {
  return {name + "_scale", name + "_scale_inv", stem_of(name) + "scale_weight",
          stem_of(name) + "scale"};
}

/// The shapes that checkpoints give to the scales of a weight of this shape.
std::vector<Sizes> scale_shapes(Recipe recipe, const Sizes& weight) {
  const ScaleGrid grid = scale_grid(recipe, static_cast<std::int64_t>(weight.end()[-2]),
                                    static_cast<std::int64_t>(weight.back()));
  const auto rows = static_cast<std::uint64_t>(grid.rows);
  const auto columns = static_cast<std::uint64_t>(grid.columns);
  std::vector<Sizes> shapes{{rows, columns}};
  const FormatTraits format = traits(recipe);
  if (format.is_per_tensor()) shapes.emplace_back();
  if (format.block_columns == kWhole) shapes.push_back({rows});
  if (format.block_columns != kWhole && format.block_rows > 1)
    shapes.push_back({rows, 1, columns, 1});
  for (Sizes& shape : shapes) shape.insert(shape.begin(), weight.begin(), weight.end() - 2);
  return shapes;
}

/// A magnitude in the row that starts at `at` which is not finite in `dtype`, if there is one.
std::optional<float> find_overflow(std::string_view row, const ConstScales& scales,
                                   fp8::Position at, DType dtype) {
  const std::int64_t block = traits(scales.recipe).block_columns;
  for (; at.column < std::ssize(row); at.column += block) {
    std::uint8_t peak = 0;
    for (const char byte : row.substr(at.column, block)) {
      peak = std::max<std::uint8_t>(peak, byte & 0x7F);
    }
    const float value = fp8::decode(scales.format, peak) * fp8::scale_of(scales, at);
    if (!std::isfinite(to_float(dtype, from_float(dtype, value)))) return value;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Fp8Weight> Fp8Weight::find(TensorStore& store, const std::string& name) {
  const TensorInfo& tensor = store.file_of(name).info(name);
  if (tensor.shape.size() < 2) return std::nullopt;
  if (tensor.dtype == "F8_E4M3") return Fp8Weight(store, name, Fp8Format::kE4M3);
  if (tensor.dtype == "F8_E5M2") return Fp8Weight(store, name, Fp8Format::kE5M2);
  return std::nullopt;
}

Fp8Weight::Fp8Weight(TensorStore& store, const std::string& name, Fp8Format format)
    : name_(name), shape_(store.file_of(name).info(name).shape), format_(format) {
  const std::vector<std::string> names = scale_names(name);
  const auto found = std::ranges::find_if(names, [&](auto& each) { return store.contains(each); });
  if (found == names.end()) {
    throw FileError(store.listing(),
                    fmt::format("tensor '{}' is {}, but has no scale: there is none of '{}'", name,
                                store.file_of(name).info(name).dtype, fmt::join(names, "', '")));
  }
  scale_name_ = *found;
  recipe_ = recipe_of(store.file_of(scale_name_));
}

Recipe Fp8Weight::recipe_of(const SafetensorsFile& file) const {
  const TensorInfo& scale = file.info(scale_name_);
  std::vector<Recipe> recipes;
  const auto add_recipes = [&recipes](ScaleType type) {
    for (const Recipe recipe : kRecipes) {
      if (traits(recipe).bits == 8 && traits(recipe).scale_type == type) recipes.push_back(recipe);
    }
  };
  if (scale.dtype == "U8" || scale.dtype == "F8_E8M0") add_recipes(ScaleType::kE8M0);
  if (scale.dtype == "F8_E8M0" || stored_float(scale.dtype)) add_recipes(ScaleType::kFloat32);
  if (recipes.empty()) {
    throw FileError(file.path(),
                    fmt::format("scale '{}' is {}, but must be F32, BF16, F16, F8_E8M0 or U8",
                                scale_name_, scale.dtype));
  }
  std::vector<std::string> known;
  for (const Recipe recipe : recipes) {
    const std::vector<Sizes> shapes = scale_shapes(recipe, shape_);
    if (std::ranges::find(shapes, scale.shape) != shapes.end()) return recipe;
    known.push_back(fmt::format("[{}] for {}", fmt::join(shapes.front(), ", "), name(recipe)));
  }
  throw FileError(file.path(),
                  fmt::format("scale '{}' is {} of the shape [{}], but must be {}", scale_name_,
                              scale.dtype, fmt::join(scale.shape, ", "), fmt::join(known, " or ")));
}

std::vector<std::string> Fp8Weight::companions() const {
  const std::string stem = stem_of(name_);
  return {scale_name_, stem + "input_scale", stem + "scale_input", stem + "activation_scale"};
}

std::vector<float> Fp8Weight::float_scales(const SafetensorsFile& file,
                                           const std::string& bytes) const {
  const std::optional<StoredFloat> format = stored_float(file.info(scale_name_).dtype);
  std::vector<float> scales;
  for (std::size_t offset = 0; offset < bytes.size(); offset += format ? bytes_of(*format) : 1) {
    const float scale = format ? static_cast<float>(load(*format, &bytes[offset]))
                               : fp8::decode_e8m0(static_cast<std::uint8_t>(bytes[offset]));
    if (!std::isfinite(scale) || scale < 0) {
      throw FileError(file.path(), fmt::format("scale '{}' holds {} at element {}, but must be "
                                               "finite and not negative",
                                               scale_name_, scale, scales.size()));
    }
    scales.push_back(scale);
  }
  return scales;
}

HostWeight Fp8Weight::read(TensorStore& store, DType dtype) const {
  HostWeight weight{name_, static_cast<std::int64_t>(shape_.size() == 3 ? shape_.front() : 1),
                    static_cast<std::int64_t>(shape_.end()[-2]),
                    static_cast<std::int64_t>(shape_.back()), Quantization{recipe_, format_}};
  SafetensorsFile& scale_file = store.file_of(scale_name_);
  const std::string stored = scale_file.read_bytes(scale_name_);
  if (traits(recipe_).scale_type == ScaleType::kE8M0) {
    weight.scales.assign(stored.begin(), stored.end());
  } else {
    const std::vector<float> floats = float_scales(scale_file, stored);
    weight.scales.resize(floats.size() * sizeof(float));
    std::memcpy(weight.scales.data(), floats.data(), weight.scales.size());
  }

  SafetensorsFile& file = store.file_of(name_);
  const ConstScales scales = weight.scales_at(weight.scales.data(), nullptr);
  weight.bytes.reserve(weight.count * weight.rows * weight.columns);
  // One row at a time, so that the bytes are never in memory twice.
  for (std::int64_t index = 0; index < weight.count * weight.rows; ++index) {
    const std::string row = file.read_bytes(name_, index * weight.columns, weight.columns);
    if (const auto flaw =
            find_overflow(row, scales, {index / weight.rows, index % weight.rows, 0}, dtype)) {
      throw FileError(
          file.path(),
          fmt::format(
              "tensor '{}', times its scale, holds {:g} in row {}, which is not finite in {}",
              name_, *flaw, index, name(dtype)));
    }
    weight.bytes.insert(weight.bytes.end(), row.begin(), row.end());
  }
  return weight;
}

}  // namespace tilepipe::checkpoint
