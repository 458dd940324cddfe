#include "checkpoint/weight_converter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "checkpoint/file_error.hpp"
#include "core/quantized_weight.hpp"

namespace tilepipe::checkpoint {
namespace {

std::string kind_text(Quantization kind) {
  return fmt::format("{} {}", name(kind.recipe), name(kind.format));
}

void quantize(HostWeight& weight, DType dtype, Quantization kind) {
  std::vector<std::uint16_t> values = std::exchange(weight.values, {});
  const ScaleGrid grid = scale_grid(kind.recipe, weight.rows, weight.columns);
  weight.kind = kind;
  weight.bytes.resize(values.size());
  weight.scales.resize(weight.count * grid.rows * grid.columns * bytes_per_scale(kind.recipe));
  tilepipe::quantize(
      {wide_type(dtype),
       weight.view_at(values.data()),
       {weight.view_at(weight.bytes.data()), weight.scales_at(weight.scales.data())}},
      {});
}

}  // namespace

void dequantize(HostWeight& weight, DType dtype) {
  if (!weight.kind) return;
  std::vector<std::uint8_t> bytes = std::exchange(weight.bytes, {});
  std::vector<std::uint8_t> scales = std::exchange(weight.scales, {});
  weight.values.resize(bytes.size());
  tilepipe::dequantize({weight.view_at(bytes.data()), weight.scales_at(scales.data()),
                        wide_type(dtype), weight.view_at(weight.values.data())},
                       {});
  weight.kind = std::nullopt;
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
