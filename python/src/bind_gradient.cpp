// The fused step of mlp's backward pass.
#include "api/activation_gradient.hpp"
#include "bindings.hpp"
#include "operands.hpp"

namespace tilepipe::python {
namespace {

void activation_gradient(nb::handle activation, nb::handle up, nb::handle gate, nb::handle hidden,
                         bool wants_hidden) {
  constexpr std::string_view kOperation = "activation_gradient";
  TensorReader reader(/*grad_enabled=*/false);
  const auto matrix = [&](std::string_view name, nb::handle object) {
    return reader.tensor({kOperation, name, object}).matrix("must be [tokens, intermediate]");
  };
  const ActivationGradient step{
      .dtype = reader.tensor({kOperation, "up", up}).dtype(),
      .activation = Argument{kOperation, "activation", activation}.activation(),
      .up = matrix("up", up),
      .gate = gate.is_none() ? Matrix{} : matrix("gate", gate),
      .hidden = matrix("hidden", hidden),
      .wants_hidden = wants_hidden};
  const Execution execution = execution_on(reader.device());
  const nb::gil_scoped_release released;
  run_activation_gradient(step, execution);
}

}  // namespace

void bind_gradient(nb::module_& module) {
  module.def("activation_gradient", activation_gradient, any("activation"), any("up"), any("gate"),
             any("hidden"), nb::arg("wants_hidden"));
}

}  // namespace tilepipe::python
