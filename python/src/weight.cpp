#include "weight.hpp"

#include <fmt/format.h>
#include <nanobind/stl/string_view.h>

#include "core/formats.hpp"

namespace tilepipe::python {
namespace {

/// The package defines it after it has imported this module.
nb::handle quantized_type() {
  static nb::handle type;  // Guarded by the GIL, which an import may release.
  if (!type.is_valid()) type = Torch::find("QuantizedTensor", "tilepipe._quantized_tensor");
  return type;
}

Weight read_quantized_weight(const Argument& argument) {
  const nb::handle object = argument.object;
  const Tensor data(argument.with(nb::getattr(object, torch().quantized_data)), Tensor::AnyDType{});
  const Recipe recipe =
      parse_recipe(nb::cast<std::string_view>(nb::getattr(object, torch().quantized_recipe)));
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
  return traits(recipe).scale_bytes() == 1 ? torch().uint8 : torch().float32;
}

}  // namespace tilepipe::python
