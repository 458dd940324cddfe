// The tensors of a call or a block: checked against each other, and copied where they must be.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "weight.hpp"

namespace tilepipe::python {

/// Checks each tensor against the first. The caller keeps its own tensors alive, and this keeps the
/// temporary ones. It throws TypeError or ValueError for bad arguments.
class TensorReader {
 public:
  explicit TensorReader(bool grad_enabled) : grad_enabled_(grad_enabled) {}

  Tensor tensor(const Argument& argument);
  /// FP8 values, whose dtype has nothing to do with the call's.
  Tensor fp8_tensor(const Argument& argument);
  Weight weight(const Argument& argument);
  std::optional<ConstVector> vector(const Argument& argument);
  void matrix(const Argument& argument, auto& values, auto& scales) {
    const Weight given = weight(argument);
    values = given.values.matrix();
    scales = given.scales;
  }
  /// `mlp` is MlpArguments or MlpWeights.
  void mlp_weights(const Arguments& given, auto& mlp) {
    matrix(given["up"], mlp.up, mlp.up_scales);
    matrix(given["down"], mlp.down, mlp.down_scales);
    mlp.activation = given["activation"].activation();
    if (const Argument gate = given["gate"]; gate.is_given())
      matrix(gate, mlp.gate, mlp.gate_scales);
    mlp.up_bias = vector(given["up_bias"]);
    mlp.gate_bias = vector(given["gate_bias"]);
    mlp.down_bias = vector(given["down_bias"]);
  }
  /// Ties the result to a tensor that requires grad.
  void depend_on(nb::handle operand);

  [[nodiscard]] Device device() const { return first_ ? first_->device() : Device::cpu(); }
  /// The first that is not quantised.
  [[nodiscard]] const std::optional<Tensor>& first_wide() const { return first_wide_; }
  /// Those that require grad, if grad is enabled. The result must then not look like a constant.
  [[nodiscard]] const std::vector<nb::object>& differentiable() const { return differentiable_; }

 protected:
  [[nodiscard]] bool is_grad_enabled() const { return grad_enabled_; }
  [[nodiscard]] bool has_copies() const { return !copies_.empty(); }
  nb::handle keep(nb::object copy) { return copies_.emplace_back(std::move(copy)); }

 private:
  void adopt(const Tensor& operand, bool is_quantized);

  bool grad_enabled_;
  std::vector<nb::object> copies_;
  std::optional<Tensor> first_;
  std::optional<Tensor> first_wide_;
  std::vector<nb::object> differentiable_;
};

/// The arguments' names start with `prefix`.
GateClamp read_clamp(const Arguments& given, const std::string& prefix = "");

/// What the spans of the library's arguments point into.
struct WeightList {
  std::vector<ConstMatrix> matrices;
  std::vector<std::optional<ConstScales>> scales;

  void add(TensorReader& reader, const Argument& argument) {
    reader.matrix(argument, matrices.emplace_back(), scales.emplace_back());
  }
  [[nodiscard]] std::int64_t outputs() const { return matrices.empty() ? 0 : matrices.back().rows; }
};

/// The tensors behind one result, or behind several that depend on them all. `x` is the first.
class Operands : public TensorReader {
 public:
  /// `x` is E4M3 if the results' dtype is given.
  explicit Operands(const Argument& x, std::optional<DType> results = std::nullopt)
      : TensorReader(torch().is_grad_enabled().ptr() == Py_True),
        x_(results ? fp8_tensor(x) : tensor(x)),
        results_(results) {}

  [[nodiscard]] const Tensor& x() const { return x_; }
  [[nodiscard]] DType dtype() const { return results_.value_or(x_.dtype()); }
  Matrix input_rows(const Tensor& input);
  std::optional<ConstMatrix> residual_rows(const Argument& residual);
  /// Allocates the result if `out` is None.
  Matrix output_rows(const Argument& out, const ConstMatrix& x, std::int64_t width);
  /// What the call returns for each of output_rows(), once they have been written.
  nb::object finish(std::size_t output = 0);
  [[nodiscard]] std::size_t output_count() const { return outputs_.size(); }

 private:
  struct Output {
    nb::object given;   ///< Null without out=.
    nb::object target;  ///< What the call writes: `given` itself where its strides allow.
  };

  Matrix allocate_output(const ConstMatrix& x, std::int64_t width);

  Tensor x_;
  std::optional<DType> results_;
  std::vector<Output> outputs_;
};

}  // namespace tilepipe::python
