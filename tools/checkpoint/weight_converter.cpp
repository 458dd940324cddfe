#include "checkpoint/weight_converter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "checkpoint/file_error.hpp"
#include "core/quantized_weight.hpp"

namespace tilepipe::checkpoint {
namespace {

std::string kind_text(Quantization kind) {
  if (traits(kind.recipe).code_type != CodeType::kFp8) return std::string(name(kind.recipe));
  return fmt::format("{} {}", name(kind.recipe), name(kind.format));
}

void quantize(HostWeight& weight, DType dtype, Quantization kind) {
  std::vector<std::uint16_t> values = std::exchange(weight.values, {});
  const Matrices source = weight.view_at(values.data());
  const FormatTraits format = traits(kind.recipe);
  const ScaleGrid grid = scale_grid(kind.recipe, weight.rows, weight.columns);
  weight.kind = kind;
  if (format.scale_type == ScaleType::kWide) weight.scale_type = wide_type(dtype);
  weight.bytes.resize(values.size() / format.values_per_byte());
  weight.scales.resize(weight.count * grid.rows * grid.columns *
                       format.scale_bytes(weight.scale_type));
  Quantized out{weight.view_at(weight.bytes.data()),
                weight.scales_at(weight.scales.data(), nullptr)};
  std::vector<float> global_scales(weight.count);
  if (format.has_global_scale) out.scales.secondary = {global_scales.data()};
  tilepipe::quantize({wide_type(dtype), source, out}, {});
  if (format.has_global_scale) set_global_scales(weight, global_scales);
}

}  // namespace

void dequantize(HostWeight& weight, DType dtype) {
  if (!weight.kind) return;
  HostWeight wide{weight.name, weight.count, weight.rows, weight.columns};
  wide.values.resize(weight.count * weight.rows * weight.columns);
  tilepipe::dequantize({weight.view_at(weight.bytes.data()),
                        weight.scales_at(weight.scales.data(), weight.secondary.data()),
                        wide_type(dtype), wide.view_at(wide.values.data())},
                       {});
  for (auto row = wide.values.begin(); row != wide.values.end() && !weight.column_order.empty();
       row += wide.columns) {
    const std::vector<std::uint16_t> sorted(row, row + wide.columns);
    for (std::int64_t place = 0; place < wide.columns; ++place)
      row[weight.column_order[place]] = sorted[place];
  }
  weight = std::move(wide);
}

WeightConverter::WeightConverter(std::filesystem::path folder, const ReadRequest& request,
                                 DType dtype)
    : folder_(std::move(folder)), request_(request), formats_{dtype} {}

void WeightConverter::convert(HostWeight& weight) {
  if (request_.dequantizes) return fall_back(weight);
  if (!request_.quantization || weight.kind == request_.quantization) return;
  if (weight.kind) {
    throw FileError(
        folder_,
        fmt::format("holds '{}' as {}, which is not quantised again as {}; without "
                    "--precision it runs as it is",
                    weight.name, kind_text(*weight.kind), kind_text(*request_.quantization)));
  }
  if (weight.columns % traits(request_.quantization->recipe).values_per_byte() != 0) {
    throw FileError(
        folder_, fmt::format("holds '{}' with {} inputs, but {} needs an even number", weight.name,
                             weight.columns, kind_text(*request_.quantization)));
  }
  quantize(weight, formats_.dtype, *request_.quantization);
}

void WeightConverter::fall_back(HostWeight& weight) {
  if (!weight.kind) return;
  if (request_.quantization) {
    throw FileError(folder_, fmt::format("holds '{}' as {} in a layout that must be dequantised, "
                                         "and it is not quantised again; leave out --precision",
                                         weight.name, kind_text(*weight.kind)));
  }
  formats_.dequantized.insert(kind_text(*weight.kind));
  dequantize(weight, formats_.dtype);
}

void WeightConverter::keep(const HostWeight& weight) {
  if (std::ranges::count(formats_.kinds, weight.kind) == 0) formats_.kinds.push_back(weight.kind);
}

}  // namespace tilepipe::checkpoint
