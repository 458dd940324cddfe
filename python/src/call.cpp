#include "call.hpp"

namespace tilepipe::python {

Call::Call(std::string_view operation, nb::handle input, const Options& options)
    : Operands(operation, input),
      execution_{
          .device = x().device(), .stream = current_stream(x().device()), .options = options} {}

Call::Call(const MlpObjects& objects, const Options& options) : Call("mlp", objects.x, options) {
  const Weight up = weight_operand("up", objects.up);
  const Weight down = weight_operand("down", objects.down);
  MlpArguments arguments{
      .dtype = x().dtype(),
      .x = input_rows(x()),
      .up = up.values.matrix(),
      .down = down.values.matrix(),
      .activation = read_activation(operation(), objects.activation),
      .up_bias = bias("up_bias", objects.up_bias),
      .gate_bias = bias("gate_bias", objects.gate_bias),
      .down_bias = bias("down_bias", objects.down_bias),
      .norm_weight = bias("norm_weight", objects.norm_weight),
      .up_scales = up.scales,
      .down_scales = down.scales,
  };
  arguments.norm_eps = read_number({operation(), "norm_eps"}, objects.norm_eps);
  if (!objects.gate.is_none()) {
    const Weight gate = weight_operand("gate", objects.gate);
    arguments.gate = gate.values.matrix();
    arguments.gate_scales = gate.scales;
  }
  arguments.residual = residual_rows(objects.residual);
  arguments.out = output_rows(objects.out, arguments.x, arguments.down.rows);
  chain_ = make_chain(arguments);
  arguments_ = arguments;
}

Call::Call(const ChainObjects& objects, const Options& options)
    : Call("chain", objects.x, options) {
  weights_ = read_weights(operation(), objects.weights);
  for (const nb::handle object : weights_) {
    const int index = static_cast<int>(weight_views_.size());
    const Weight weight = weight_operand("weights", object, index);
    weight_views_.push_back(weight.values.matrix());
    weight_scales_.push_back(weight.scales);
  }
  ChainArguments arguments{.dtype = x().dtype(),
                           .x = input_rows(x()),
                           .weights = weight_views_,
                           .activation = read_activation(operation(), objects.activation),
                           .scales = weight_scales_};
  const std::int64_t width = weight_views_.empty() ? 0 : weight_views_.back().rows;
  arguments.out = output_rows(objects.out, arguments.x, width);
  chain_ = make_chain(arguments);
  arguments_ = arguments;
}

std::optional<ConstVector> Call::bias(std::string_view argument, nb::handle object) {
  if (object.is_none()) return std::nullopt;
  return operand(argument, object).vector();
}

nb::object Call::run(const Overrides& overrides, std::optional<Workspace> workspace) {
  run_in_workspace(chain_, execution_, overrides, workspace, x().object());
  return finish();
}

}  // namespace tilepipe::python
