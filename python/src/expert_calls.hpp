// One Python call of moe or grouped_gemm, validated and lowered as call.hpp does a chain.
#pragma once

#include <span>
#include <vector>

#include "api/ragged.hpp"
#include "call.hpp"

namespace tilepipe::python {

/// The Python arguments of tilepipe.moe. Those left out are None.
struct MoeObjects {
  nb::handle x, gate_up, down, expert_ids, expert_weights, activation, gate_up_bias, down_bias;
  nb::handle gated, interleaved, limit, alpha, up_offset, out;
};

class MoeCall : public Operands {
 public:
  MoeCall(const MoeObjects& objects, const Options& options);

  [[nodiscard]] const MoeArguments& arguments() const { return arguments_; }
  [[nodiscard]] const Experts& work() const { return experts_; }
  [[nodiscard]] const Execution& execution() const { return execution_; }

  nb::object run(const Overrides& overrides = {}, std::optional<Workspace> workspace = {});

 private:
  void read_choices(nb::handle ids, nb::handle weights);
  ConstMatrix choice_rows(const Tensor& tensor);
  std::optional<ConstMatrix> biases(std::string_view argument, nb::handle object);

  Execution execution_;
  MoeArguments arguments_;
  Experts experts_;
};

/// The tensors of one GEMM of a group.
class GroupOperands : public Operands {
 public:
  GroupOperands(int index, nb::handle input_object, nb::handle weight_object,
                nb::handle out_object);

  using Operands::finish;
  using Operands::x;

  ConstMatrix input;
  ConstMatrix weight;
  std::optional<ConstScales> scales;
  Matrix out;
};

class GroupedCall {
 public:
  GroupedCall(nb::handle inputs, nb::handle weights, nb::handle outs, const Options& options);

  [[nodiscard]] bool needs_gradient() const;
  [[nodiscard]] const Operands& group(std::size_t index) const { return groups_.at(index); }
  [[nodiscard]] std::span<const Chain> work() const { return chains_; }
  [[nodiscard]] const Execution& execution() const { return execution_; }

  /// Returns a list.
  nb::object run(const Overrides& overrides = {}, std::optional<Workspace> workspace = {});

 private:
  nb::tuple inputs_;
  nb::tuple weights_;
  std::vector<GroupOperands> groups_;
  std::vector<Chain> chains_;
  Execution execution_;
};

}  // namespace tilepipe::python
