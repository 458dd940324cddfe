// The tensors of one Python call: checked against x, viewed as rows, and copied where they must be.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "tensor.hpp"
#include "weight.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to.

namespace tilepipe::python {

/// The caller keeps its own tensors alive, and this keeps the temporary ones.
class Operands {
 public:
  [[nodiscard]] std::string_view operation() const { return operation_; }
  /// Grad mode is on and an operand requires grad, so the result must not look like a constant.
  [[nodiscard]] bool needs_gradient() const { return !differentiable_.empty(); }
  [[nodiscard]] const std::vector<nb::object>& differentiable() const { return differentiable_; }

 protected:
  /// This and the readers below throw TypeError or ValueError for bad arguments.
  Operands(std::string_view operation, nb::handle x) : Operands(Label{operation, "x"}, x) {}
  /// With an index in its label, x is one of several inputs, and `out` one of `outs`.
  Operands(const Label& label, nb::handle x);

  [[nodiscard]] const Tensor& x() const { return x_; }
  Tensor operand(std::string_view argument, nb::handle object, int index = -1);
  Weight weight_operand(std::string_view argument, nb::handle object, int index = -1);
  Matrix input_rows(const Tensor& tensor);
  std::optional<ConstMatrix> residual_rows(nb::handle residual);
  /// Allocates the result if `out` is None.
  Matrix output_rows(nb::handle out, const ConstMatrix& x, std::int64_t width);
  /// Ties the result to a tensor that requires grad.
  void depend_on(nb::handle tensor);

  /// What the call returns, once output_rows() have been written.
  nb::object finish();

 private:
  void adopt(const Tensor& tensor);
  Matrix allocate_output(const ConstMatrix& x, std::int64_t width);

  std::string_view operation_;
  bool grad_enabled_;
  Tensor x_;
  nb::object given_out_;  ///< Null without out=.
  nb::object target_;     ///< What the call writes: `given_out_` itself where its strides allow.
  std::vector<nb::object> copies_;
  std::vector<nb::object> differentiable_;
};

/// torch's current stream on the device. Null for the CPU.
CUstream_st* current_stream(Device device);
Activation read_activation(std::string_view operation, nb::handle name);
float read_number(const Label& label, nb::handle object);
[[noreturn]] void refuse_type(const Label& label, nb::handle object, std::string_view expected);
/// The tensors may come from a generator, so the caller must keep the result.
nb::tuple read_tensors(const Label& label, nb::handle tensors);
inline nb::tuple read_weights(std::string_view operation, nb::handle weights) {
  return read_tensors({operation, "weights"}, weights);
}

}  // namespace tilepipe::python
