#include "weight.hpp"

#include <fmt/format.h>
#include <nanobind/stl/string_view.h>

#include "operands.hpp"
#include "tilepipe/errors.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe::python {
namespace {

bool is_instance(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

/// The package defines it after it has imported this module.
nb::handle quantized_type() {
  static PyObject* type = nullptr;  // Guarded by the GIL, which an import may release.
  if (type == nullptr) {
    nb::object found = nb::module_::import_("tilepipe._quantized_tensor").attr("QuantizedTensor");
    type = found.release().ptr();
  }
  return type;
}

/// A matrix as a stack of one.
ConstMatrices stack_of(const Tensor& tensor) {
  if (tensor.rank() == 3) return tensor.matrices();
  const ConstMatrix one = tensor.matrix();
  return {one.data, 1, one.rows, one.columns, 0, one.row_stride, one.column_stride};
}

Weight read_quantized_weight(const Label& label, nb::handle object) {
  const Tensor data(label, nb::getattr(object, torch().quantized_data), Tensor::AnyDType{});
  const Tensor scales(label, nb::getattr(object, torch().quantized_scales), Tensor::AnyDType{});
  const Recipe recipe =
      parse_recipe(nb::cast<std::string_view>(nb::getattr(object, torch().quantized_recipe)));
  const nb::object format = nb::getattr(data.object(), torch().dtype);
  const ConstMatrices bytes = stack_of(data);
  const ConstMatrices given = stack_of(scales);

  // The library takes no sizes with the scales, and both tensors can be changed in place.
  const ScaleGrid grid = scale_grid(recipe, bytes.rows, bytes.columns);
  const nb::handle scale_dtype = recipe == Recipe::kMxfp8 ? torch().uint8 : torch().float32;
  if (given.count != bytes.count || given.rows != grid.rows || given.columns != grid.columns ||
      scales.device() != data.device() ||
      !nb::getattr(scales.object(), torch().dtype).is(scale_dtype) ||
      (!format.is(torch().e4m3) && !format.is(torch().e5m2))) {
    throw InvalidArgument(fmt::format(
        "{} has data or scales whose shape, dtype or device was changed, but {} needs FP8 data and "
        "{} x {} scales of {} for each matrix, on one device",
        to_string(label), name(recipe), grid.rows, grid.columns, nb::str(scale_dtype).c_str()));
  }
  return {data,
          ConstScales{recipe, format.is(torch().e4m3) ? Fp8Format::kE4M3 : Fp8Format::kE5M2,
                      given.data, given.row_stride, given.column_stride, given.matrix_stride}};
}

}  // namespace

Weight read_weight(const Label& label, nb::handle object) {
  if (is_instance(object, torch().tensor_type)) return {Tensor(label, object)};
  if (is_instance(object, quantized_type())) return read_quantized_weight(label, object);
  refuse_type(label, object, "a torch.Tensor or a tilepipe.QuantizedTensor");
}

}  // namespace tilepipe::python
