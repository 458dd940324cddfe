#include "operands.hpp"

namespace tilepipe::python {
namespace {

bool is_leaf_or_views_one(nb::handle tensor) {
  const nb::object base = tensor.attr("_base");
  return nb::cast<bool>((base.is_none() ? tensor : nb::handle(base)).attr("is_leaf"));
}

}  // namespace

Tensor TensorReader::tensor(const Argument& argument) {
  Tensor result(argument);
  adopt(result, /*is_quantized=*/false);
  return result;
}

Tensor TensorReader::fp8_tensor(const Argument& argument) {
  Tensor result(argument, Tensor::AnyDType{});
  if (const nb::object dtype = result.torch_dtype(); !dtype.is(torch().e4m3)) {
    argument.refuse_type(
        fmt::format("is {}, but with scales must be torch.float8_e4m3fn", text_of(dtype)));
  }
  adopt(result, /*is_quantized=*/true);
  if (result.requires_grad()) depend_on(result.object());
  return result;
}

Weight TensorReader::weight(const Argument& argument) {
  Weight result = read_weight(argument);
  adopt(result.values, result.scales.has_value());
  if (result.widened_scales.is_valid()) keep(result.widened_scales);
  return result;
}

std::optional<ConstVector> TensorReader::vector(const Argument& argument) {
  if (!argument.is_given()) return std::nullopt;
  return tensor(argument).vector();
}

void TensorReader::adopt(const Tensor& operand, bool is_quantized) {
  if (!first_) first_ = operand;
  if (!is_quantized) {
    if (!first_wide_) first_wide_ = operand;
    operand.require_like(*first_wide_);
    if (grad_enabled_ && operand.requires_grad()) depend_on(operand.object());
  }
  operand.require_device_of(*first_);
}

void TensorReader::depend_on(nb::handle operand) {
  if (grad_enabled_) differentiable_.push_back(nb::borrow(operand));
}

GateClamp read_clamp(const Arguments& given, const std::string& prefix) {
  GateClamp clamp{.alpha = given[prefix + "alpha"].number(),
                  .up_offset = given[prefix + "up_offset"].number()};
  if (const Argument limit = given[prefix + "limit"]; limit.is_given())
    clamp.limit = limit.number();
  return clamp;
}

std::optional<ConstMatrix> Operands::residual_rows(const Argument& residual) {
  if (!residual.is_given()) return std::nullopt;
  const Tensor given = tensor(residual);
  given.require_leading_shape_of(x_);
  return input_rows(given);
}

Matrix Operands::input_rows(const Tensor& input) {
  if (const std::optional<Matrix> view = input.token_rows()) return *view;
  const nb::handle copy = keep(input.object().attr("contiguous")());
  return Tensor(input.argument().with(copy), Tensor::AnyDType{}).token_rows().value();
}

Matrix Operands::output_rows(const Argument& out, const ConstMatrix& x, std::int64_t width) {
  Output& output = outputs_.emplace_back();
  if (!out.is_given()) return allocate_output(x, width);

  const Tensor given = tensor(out);
  given.require_leading_shape_of(x_);
  if (is_grad_enabled() && given.requires_grad() && is_leaf_or_views_one(out.object)) {
    out.refuse_value("is a leaf that requires grad, so it needs torch.no_grad()");
  }
  output.given = nb::borrow(out.object);
  if (const std::optional<Matrix> view = given.token_rows()) {
    output.target = output.given;
    return *view;
  }
  given.require_unexpanded();
  return allocate_output(x, nb::cast<std::int64_t>(output.given.attr("size")(-1)));
}

Matrix Operands::allocate_output(const ConstMatrix& x, std::int64_t width) {
  // empty_like() has no shape to parse, so it is the quicker one; but it copies x's layout.
  const bool like_x =
      width == x.columns && x.column_stride == 1 && x.row_stride == width && !has_copies();
  nb::object& target = outputs_.back().target;
  if (results_) {
    target = x_.object().attr(torch().new_empty)(x_.shape_with_width(width),
                                                 nb::arg("dtype") = torch().dtype_of(*results_));
  } else {
    target = like_x ? torch().empty_like(x_.object())
                    : x_.object().attr(torch().new_empty)(x_.shape_with_width(width));
  }
  return {.data = data_of(target), .rows = x.rows, .columns = width};
}

nb::object Operands::finish(std::size_t output) {
  const auto& [given, target] = outputs_.at(output);
  if (!given.is_valid()) return target;
  if (target.is(given)) {
    torch().increment_version(given);
  } else {
    given.attr("detach")().attr("copy_")(target);
  }
  return given;
}

}  // namespace tilepipe::python
