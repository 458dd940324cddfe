// The fused step of mlp's backward pass.
#include "api/activation_gradient.hpp"
#include "bindings.hpp"
#include "operands.hpp"

namespace tilepipe::python {
namespace {

void activation_gradient(nb::handle activation, nb::handle up, nb::handle gate, nb::handle hidden,
                         bool wants_hidden) {
  constexpr std::string_view kOperation = "activation_gradient";
  const Tensor first({kOperation, "up"}, up);
  const auto writable = [&](std::string_view argument, nb::handle object) -> Matrix {
    const Tensor tensor({kOperation, argument}, object);
    tensor.require_like(first);
    const ConstMatrix view = tensor.matrix("must be [tokens, intermediate]");
    return {data_of(object), view.rows, view.columns, view.row_stride, view.column_stride};
  };
  const ActivationGradient step{.dtype = first.dtype(),
                                .activation = read_activation(kOperation, activation),
                                .up = writable("up", up),
                                .gate = gate.is_none() ? Matrix{} : writable("gate", gate),
                                .hidden = writable("hidden", hidden),
                                .wants_hidden = wants_hidden};
  const Execution execution{first.device(), current_stream(first.device())};
  const nb::gil_scoped_release released;
  run_activation_gradient(step, execution);
}

}  // namespace

void bind_gradient(nb::module_& module) {
  module.def("activation_gradient", activation_gradient, any("activation"), any("up"), any("gate"),
             any("hidden"), nb::arg("wants_hidden"));
}

}  // namespace tilepipe::python
