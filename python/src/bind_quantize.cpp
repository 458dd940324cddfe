// quantize and dequantize. The package checks the dtypes, and allocates the results.
#include "bindings.hpp"
#include "weight.hpp"

namespace tilepipe::python {
namespace {

WideType wide_type_of(const Tensor& tensor) {
  return torch().wide_type_of(tensor.torch_dtype());
}

Quantized view_of(const Weight& weight, const Tensor& wide) {
  weight.values.require_device_of(wide);
  return {weight.values.stack(), weight.scales.value()};
}

void quantize_into(nb::handle weight, nb::handle out, nb::handle transposed) {
  const Tensor source({"quantize", "weight", weight}, Tensor::AnyDType{});
  QuantizeArguments arguments{wide_type_of(source), source.stack(),
                              view_of(read_weight({"quantize", "out", out}), source)};
  if (!transposed.is_none()) {
    arguments.transposed = view_of(read_weight({"quantize", "transposed", transposed}), source);
  }
  const Execution execution = execution_on(source.device());
  const nb::gil_scoped_release released;
  quantize(arguments, execution);
}

void dequantize_into(nb::handle weight, nb::handle out) {
  const Tensor target({"dequantize", "out", out}, Tensor::AnyDType{});
  const Weight source = read_weight({"dequantize", "the weight", weight});
  const auto [bytes, scales] = view_of(source, target);
  const DequantizeArguments arguments{bytes, scales, wide_type_of(target), target.stack()};
  const Execution execution = execution_on(target.device());
  const nb::gil_scoped_release released;
  dequantize(arguments, execution);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("quantize", quantize_into, nb::arg("weight"), nb::arg("out"),
             nb::arg("transposed") = nb::none());
  module.def("dequantize", dequantize_into);
}

}  // namespace tilepipe::python
