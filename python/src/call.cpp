#include "call.hpp"

#include <fmt/format.h>
#include <nanobind/stl/string_view.h>

#include "core/refuse.hpp"

namespace tilepipe::python {
namespace {

CUstream_st* current_stream(Device device) {
  if (device.is_cpu()) return nullptr;
  return static_cast<CUstream_st*>(to_pointer(torch().current_raw_stream(device.gpu)));
}

[[noreturn]] void refuse_type(const Label& label, nb::handle object, std::string_view expected) {
  throw nb::type_error(fmt::format("{} is of type {}, but must be {}", to_string(label),
                                   nb::str(object.type().attr("__name__")).c_str(), expected)
                           .c_str());
}

bool is_leaf_or_views_one(nb::handle tensor) {
  const nb::object base = tensor.attr("_base");
  return nb::cast<bool>((base.is_none() ? tensor : nb::handle(base)).attr("is_leaf"));
}

}  // namespace

Call::Call(std::string_view operation, nb::handle x, const Options& options)
    : operation_(operation),
      grad_enabled_(torch().is_grad_enabled().ptr() == Py_True),
      x_({operation, "x"}, x),
      execution_{.device = x_.device(), .stream = current_stream(x_.device()), .options = options} {
  if (grad_enabled_ && x_.requires_grad()) differentiable_.push_back(nb::borrow(x));
}

Call::Call(const MlpObjects& objects, const Options& options) : Call("mlp", objects.x, options) {
  MlpArguments arguments{
      .dtype = x_.dtype(),
      .x = input_rows(x_),
      .up = operand("up", objects.up).matrix(),
      .down = operand("down", objects.down).matrix(),
      .activation = activation(objects.activation),
      .up_bias = bias("up_bias", objects.up_bias),
      .gate_bias = bias("gate_bias", objects.gate_bias),
      .down_bias = bias("down_bias", objects.down_bias),
  };
  if (!objects.gate.is_none()) arguments.gate = operand("gate", objects.gate).matrix();
  if (!objects.residual.is_none()) {
    const Tensor residual = operand("residual", objects.residual);
    residual.require_leading_shape_of(x_);
    arguments.residual = input_rows(residual);
  }
  arguments.out = output_rows(objects.out, arguments.x, arguments.down.rows);
  chain_ = make_chain(arguments);
  arguments_ = arguments;
}

Call::Call(const ChainObjects& objects, const Options& options)
    : Call("chain", objects.x, options) {
  if (!nb::isinstance<nb::iterable>(objects.weights)) {
    refuse_type({operation_, "weights"}, objects.weights, "a sequence of tensors");
  }
  weights_ = nb::tuple(objects.weights);
  for (const nb::handle weight : weights_) {
    const int index = static_cast<int>(weight_views_.size());
    weight_views_.push_back(operand("weights", weight, index).matrix());
  }
  ChainArguments arguments{.dtype = x_.dtype(),
                           .x = input_rows(x_),
                           .weights = weight_views_,
                           .activation = activation(objects.activation)};
  const std::int64_t width = weight_views_.empty() ? 0 : weight_views_.back().rows;
  arguments.out = output_rows(objects.out, arguments.x, width);
  chain_ = make_chain(arguments);
  arguments_ = arguments;
}

Tensor Call::operand(std::string_view argument, nb::handle object, int index) {
  Tensor tensor({operation_, argument, index}, object);
  tensor.require_like(x_);
  if (grad_enabled_ && tensor.requires_grad()) differentiable_.push_back(nb::borrow(object));
  return tensor;
}

std::optional<ConstVector> Call::bias(std::string_view argument, nb::handle object) {
  if (object.is_none()) return std::nullopt;
  return operand(argument, object).vector();
}

Activation Call::activation(nb::handle name) const {
  std::string_view text;
  if (!nb::try_cast(name, text)) refuse_type({operation_, "activation"}, name, "a str");
  try {
    return parse_activation(text);
  } catch (const InvalidArgument& error) {
    refuse(operation_, "{}", error.what());
  }
}

Matrix Call::input_rows(const Tensor& tensor) {
  if (const std::optional<Matrix> view = tensor.token_rows()) return *view;
  copies_.push_back(tensor.object().attr("contiguous")());
  return Tensor({operation_, "copy"}, copies_.back()).token_rows().value();
}

Matrix Call::output_rows(nb::handle out, const ConstMatrix& x, std::int64_t width) {
  if (out.is_none()) return allocate_output(x, width);

  const Tensor tensor = operand("out", out);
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

Matrix Call::allocate_output(const ConstMatrix& x, std::int64_t width) {
  // empty_like() has no shape to parse, so it is the quicker one; but it copies x's layout.
  const bool like_x =
      width == x.columns && x.column_stride == 1 && x.row_stride == width && copies_.empty();
  target_ = like_x ? torch().empty_like(x_.object())
                   : x_.object().attr(torch().new_empty)(x_.shape_with_width(width));
  return {.data = data_of(target_), .rows = x.rows, .columns = width};
}

nb::object Call::run(const Overrides& overrides, std::optional<Workspace> workspace) {
  // Freeing this on return is safe: torch hands the block only to later work on the same stream.
  nb::object scratch;
  if (workspace) {
    execution_.workspace = *workspace;
  } else if (const std::size_t bytes = workspace_size(chain_, execution_); bytes != 0) {
    scratch = x_.object().attr(torch().new_empty)((bytes + kElementBytes - 1) / kElementBytes);
    execution_.workspace = {data_of(scratch), bytes};
  }
  {
    const nb::gil_scoped_release released;
    tilepipe::run(chain_, execution_, overrides);
  }
  if (!given_out_.is_valid()) return target_;
  if (target_.is(given_out_)) {
    torch().increment_version(given_out_);
  } else {
    given_out_.attr("detach")().attr("copy_")(target_);
  }
  return given_out_;
}

}  // namespace tilepipe::python
