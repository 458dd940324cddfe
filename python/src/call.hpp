// One Python call, validated and lowered to a chain, with the temporary tensors that it needs.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "api/dispatch.hpp"
#include "tensor.hpp"

namespace tilepipe::python {

/// The Python arguments of tilepipe.mlp. Those left out are None.
struct MlpObjects {
  nb::handle x, up, down, activation, gate, up_bias, gate_bias, down_bias, residual, out;
};

struct ChainObjects {
  nb::handle x, weights, activation, out;
};

class Call {
 public:
  /// These throw TypeError or ValueError for bad arguments.
  Call(const MlpObjects& objects, const Options& options);
  Call(const ChainObjects& objects, const Options& options);

  // Moving keeps the arguments' view of `weight_views_` valid, and copying would not.
  Call(Call&&) = default;

  using Arguments = std::variant<MlpArguments, ChainArguments>;
  [[nodiscard]] const Arguments& arguments() const { return arguments_; }
  [[nodiscard]] const Chain& chain() const { return chain_; }
  [[nodiscard]] const Execution& execution() const { return execution_; }
  /// Grad mode is on and an operand requires grad, so the result must not look like a constant.
  [[nodiscard]] bool needs_gradient() const { return !differentiable_.empty(); }
  [[nodiscard]] const std::vector<nb::object>& differentiable() const { return differentiable_; }

  /// Runs the call and returns its result. The workspace comes from torch unless one is given.
  nb::object run(const Overrides& overrides = {}, std::optional<Workspace> workspace = {});

 private:
  Call(std::string_view operation, nb::handle x, const Options& options);

  Tensor operand(std::string_view argument, nb::handle object, int index = -1);
  std::optional<ConstVector> bias(std::string_view argument, nb::handle object);
  Matrix input_rows(const Tensor& tensor);
  Matrix output_rows(nb::handle out, const ConstMatrix& x, std::int64_t width);
  Matrix allocate_output(const ConstMatrix& x, std::int64_t width);
  Activation activation(nb::handle name) const;

  std::string_view operation_;
  bool grad_enabled_;
  Tensor x_;
  Execution execution_;
  std::vector<ConstMatrix> weight_views_;
  Arguments arguments_;
  Chain chain_;

  nb::object given_out_;  ///< Null without out=.
  nb::object target_;     ///< What the chain writes: `given_out_` itself where its strides allow.
  nb::tuple weights_;     ///< A chain's weights may have come from a generator.
  std::vector<nb::object> copies_;
  std::vector<nb::object> differentiable_;
};

}  // namespace tilepipe::python
