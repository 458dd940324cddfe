#include "operands.hpp"

#include <fmt/format.h>
#include <nanobind/stl/string_view.h>

#include "core/refuse.hpp"

namespace tilepipe::python {
namespace {

bool is_leaf_or_views_one(nb::handle tensor) {
  const nb::object base = tensor.attr("_base");
  return nb::cast<bool>((base.is_none() ? tensor : nb::handle(base)).attr("is_leaf"));
}

}  // namespace

Operands::Operands(const Label& label, nb::handle x)
    : operation_(label.operation),
      grad_enabled_(torch().is_grad_enabled().ptr() == Py_True),
      x_(label, x) {
  if (grad_enabled_ && x_.requires_grad()) depend_on(x);
}

Tensor Operands::operand(std::string_view argument, nb::handle object, int index) {
  Tensor tensor({operation_, argument, index}, object);
  adopt(tensor);
  return tensor;
}

Weight Operands::weight_operand(std::string_view argument, nb::handle object, int index) {
  Weight weight = read_weight({operation_, argument, index}, object);
  if (weight.scales) {
    weight.values.require_device_of(x_);
  } else {
    adopt(weight.values);
  }
  return weight;
}

void Operands::adopt(const Tensor& tensor) {
  tensor.require_like(x_);
  if (grad_enabled_ && tensor.requires_grad()) depend_on(tensor.object());
}

void Operands::depend_on(nb::handle tensor) {
  if (grad_enabled_) differentiable_.push_back(nb::borrow(tensor));
}

std::optional<ConstMatrix> Operands::residual_rows(nb::handle residual) {
  if (residual.is_none()) return std::nullopt;
  const Tensor tensor = operand("residual", residual);
  tensor.require_leading_shape_of(x_);
  return input_rows(tensor);
}

Matrix Operands::input_rows(const Tensor& tensor) {
  if (const std::optional<Matrix> view = tensor.token_rows()) return *view;
  copies_.push_back(tensor.object().attr("contiguous")());
  return Tensor(tensor.label(), copies_.back(), Tensor::AnyDType{}).token_rows().value();
}

Matrix Operands::output_rows(nb::handle out, const ConstMatrix& x, std::int64_t width) {
  if (out.is_none()) return allocate_output(x, width);

  const int index = x_.label().index;
  const Tensor tensor = operand(index < 0 ? "out" : "outs", out, index);
  tensor.require_leading_shape_of(x_);
  if (grad_enabled_ && tensor.requires_grad() && is_leaf_or_views_one(out)) {
    refuse(operation_, "out is a leaf that requires grad, so it needs torch.no_grad()");
  }
  given_out_ = nb::borrow(out);
  if (const std::optional<Matrix> view = tensor.token_rows()) {
    target_ = given_out_;
    return *view;
  }
  tensor.require_unexpanded();
  return allocate_output(x, nb::cast<std::int64_t>(out.attr("size")(-1)));
}

Matrix Operands::allocate_output(const ConstMatrix& x, std::int64_t width) {
  // empty_like() has no shape to parse, so it is the quicker one; but it copies x's layout.
  const bool like_x =
      width == x.columns && x.column_stride == 1 && x.row_stride == width && copies_.empty();
  target_ = like_x ? torch().empty_like(x_.object())
                   : x_.object().attr(torch().new_empty)(x_.shape_with_width(width));
  return {.data = data_of(target_), .rows = x.rows, .columns = width};
}

nb::object Operands::finish() {
  if (!given_out_.is_valid()) return target_;
  if (target_.is(given_out_)) {
    torch().increment_version(given_out_);
  } else {
    given_out_.attr("detach")().attr("copy_")(target_);
  }
  return given_out_;
}

CUstream_st* current_stream(Device device) {
  if (device.is_cpu()) return nullptr;
  return static_cast<CUstream_st*>(to_pointer(torch().current_raw_stream(device.gpu)));
}

Activation read_activation(std::string_view operation, nb::handle name) {
  std::string_view text;
  if (!nb::try_cast(name, text)) refuse_type({operation, "activation"}, name, "a str");
  try {
    return parse_activation(text);
  } catch (const InvalidArgument& error) {
    refuse(operation, "{}", error.what());
  }
}

void refuse_type(const Label& label, nb::handle object, std::string_view expected) {
  throw nb::type_error(fmt::format("{} is of type {}, but must be {}", to_string(label),
                                   nb::str(object.type().attr("__name__")).c_str(), expected)
                           .c_str());
}

float read_number(const Label& label, nb::handle object) {
  // A tensor would convert too, by waiting for its device.
  double value = 0;
  if (PyBool_Check(object.ptr()) ||
      PyObject_TypeCheck(object.ptr(),
                         reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr())) ||
      !nb::try_cast(object, value)) {
    refuse_type(label, object, "a number");
  }
  return static_cast<float>(value);
}

nb::tuple read_tensors(const Label& label, nb::handle tensors) {
  // A type may have __iter__ and still refuse, as a tensor of no dimensions does.
  const nb::object iterator = nb::steal(PyObject_GetIter(tensors.ptr()));
  if (!iterator.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
    refuse_type(label, tensors, "a sequence of tensors");
  }
  return nb::tuple(nb::handle(iterator));
}

}  // namespace tilepipe::python
