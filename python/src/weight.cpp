#include "weight.hpp"

#include <fmt/format.h>

#include "core/quantized_weight.hpp"

namespace tilepipe::python {
namespace {

/// The package defines it after it has imported this module.
nb::handle quantized_type() {
  static nb::handle type;  // Guarded by the GIL, which an import may release.
  if (!type.is_valid()) type = Torch::find("QuantizedTensor", "tilepipe._quantized_tensor");
  return type;
}

/// Nothing is widened, so no call copies any part of it.
Weight read_four_bit_weight(const Argument& argument, const Tensor& data, Recipe recipe) {
  const FormatTraits format = traits(recipe);
  const Matrices bytes = data.stack();
  const ScaleGrid grid = scale_grid(recipe, bytes);
  // The library takes no sizes with these, and each tensor can be changed in place.
  const auto require = [&](bool holds) {
    if (holds) return;
    argument.refuse_value(fmt::format(
        "has a tensor whose shape, dtype or device was changed, but {} needs bytes with {} x {} "
        "scales for each matrix, on one device",
        format.name, grid.rows, grid.columns));
  };
  const auto read = [&](nb::handle part, nb::handle dtype) {
    const Tensor tensor(argument.with(part), Tensor::AnyDType{});
    const Matrices view = tensor.stack();
    require(tensor.device() == data.device() && tensor.torch_dtype().is(dtype) &&
            view.count == bytes.count);
    return view;
  };
  const auto has_grid = [&](const Matrices& view) {
    return view.rows == grid.rows && view.columns == grid.columns;
  };
  require(data.torch_dtype().is(torch().uint8));

  const nb::object own = nb::getattr(argument.object, torch().quantized_scales);
  const nb::object dtype = nb::getattr(own, torch().dtype);
  const bool is_narrow = format.scale_type == ScaleType::kWide &&
                         (dtype.is(torch().bfloat16) || dtype.is(torch().float16));
  const Matrices given = read(own, is_narrow ? nb::handle(dtype) : scale_dtype_of(recipe));
  require(has_grid(given));
  Scales scales{recipe,
                {},
                given.data,
                given.row_stride,
                given.column_stride,
                given.matrix_stride,
                is_narrow ? torch().wide_type_of(dtype) : WideType::kFloat32};

  const nb::object secondary = nb::getattr(argument.object, torch().quantized_secondary);
  if (secondary.is_none()) return {data, scales};
  const Matrices view = read(secondary, format.has_global_scale ? torch().float32 : torch().uint8);
  const bool is_shared = format.has_global_scale && view.rows == 1;
  require(format.has_global_scale ? view.columns == 1 && (is_shared || view.rows == grid.rows)
                                  : has_grid(view));
  scales.secondary = {view.data, is_shared ? 0 : view.row_stride, view.column_stride,
                      view.matrix_stride};
  return {data, scales};
}

Weight read_quantized_weight(const Argument& argument) {
  const nb::handle object = argument.object;
  const Tensor data(argument.with(nb::getattr(object, torch().quantized_data)), Tensor::AnyDType{});
  const Recipe recipe =
      parse_recipe(nb::cast<std::string_view>(nb::getattr(object, torch().quantized_recipe)));
  if (traits(recipe).bits == 4) return read_four_bit_weight(argument, data, recipe);
  const nb::handle scale_dtype = scale_dtype_of(recipe);
  // Narrow scales are widened for each call, so that they are as new as the data.
  const nb::object own = nb::getattr(object, torch().quantized_scales);
  const bool is_wide = nb::getattr(own, torch().dtype).is(scale_dtype);
  const nb::object widened = is_wide ? nb::object() : object.attr("_wide_scales")();
  const Tensor scales(argument.with(is_wide ? own : widened), Tensor::AnyDType{});
  const nb::object format = data.torch_dtype();
  const Matrices bytes = data.stack();
  const Matrices given = scales.stack();

  // The library takes no sizes with the scales, and both tensors can be changed in place.
  const ScaleGrid grid = scale_grid(recipe, bytes.rows, bytes.columns);
  const bool fits =
      given.count == bytes.count && given.rows == grid.rows && given.columns == grid.columns;
  if (!fits || scales.device() != data.device() ||
      (!is_wide && !scales.torch_dtype().is(scale_dtype)) ||
      (!format.is(torch().e4m3) && !format.is(torch().e5m2))) {
    const std::string shapes =
        fmt::format("; scales is [{}, {}, {}], but must be [{}, {}, {}]", given.count, given.rows,
                    given.columns, bytes.count, grid.rows, grid.columns);
    argument.refuse_value(fmt::format(
        "has data or scales whose shape, dtype or device was changed, but {} needs FP8 data and "
        "{} x {} scales of {} for each matrix, on one device{}",
        name(recipe), grid.rows, grid.columns, text_of(scale_dtype), fits ? "" : shapes));
  }
  return {data,
          Scales{recipe, format.is(torch().e4m3) ? Fp8Format::kE4M3 : Fp8Format::kE5M2, given.data,
                 given.row_stride, given.column_stride, given.matrix_stride},
          widened};
}

}  // namespace

Weight read_weight(const Argument& argument) {
  if (argument.is_instance(torch().tensor_type)) return {Tensor(argument)};
  if (argument.is_instance(quantized_type())) return read_quantized_weight(argument);
  argument.refuse_class("a torch.Tensor or a tilepipe.QuantizedTensor");
}

nb::handle scale_dtype_of(Recipe recipe) {
  if (traits(recipe).scale_type == ScaleType::kE4M3) return torch().e4m3;
  return traits(recipe).scale_bytes() == 1 ? torch().uint8 : torch().float32;
}

}  // namespace tilepipe::python
