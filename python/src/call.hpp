// One Python call of any operation, validated and lowered, with the temporary tensors that it
// needs.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "operands.hpp"
#include "parallel/peer_group.hpp"
#include "program/prepared_call.hpp"

namespace tilepipe::python {

class Call {
 public:
  using Tunable = std::variant<MlpArguments, ChainArguments, LayerArguments, MoeArguments>;

  /// Throws TypeError or ValueError for bad arguments. `signature` must outlive the call.
  Call(const Signature& signature, nb::tuple values, const Options& options);
  // `tunable_` points into other members.
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] Work work() const;
  [[nodiscard]] const std::optional<Tunable>& tunable() const { return tunable_; }
  [[nodiscard]] const Execution& execution() const { return execution_; }
  [[nodiscard]] bool needs_gradient() const;
  [[nodiscard]] const std::vector<nb::object>& differentiable(std::size_t result) const {
    return results_.at(results_.size() == 1 ? 0 : result).differentiable();
  }

  /// Returns the result, or a layer's or a grouped GEMM's list. Unless given, the workspace comes
  /// from torch.
  nb::object run(const Overrides& overrides = {}, std::optional<Workspace> workspace = {});

  /// The same, where `launch` queues the work in run()'s place, without the GIL.
  nb::object run_by(const std::function<void(const WorkspaceSource&)>& launch);

 private:
  nb::object finish();
  void read_mlp(const Arguments& given);
  void read_chain(const Arguments& given);
  void read_layer(const Arguments& given);
  void read_moe(const Arguments& given);
  void read_grouped_gemm(const Arguments& given);
  void launch(const Overrides& overrides, std::optional<Workspace> workspace);

  nb::tuple values_;  ///< They own the memory that the views point into.
  std::vector<Operands> results_;
  WeightList weights_;
  std::vector<Linear> next_proj_;
  std::vector<Matrix> next_out_;
  std::optional<Tunable> tunable_;
  std::variant<Chain, LayerCall, Experts, std::vector<Chain>> work_;
  Execution execution_;
  std::optional<Workspace> workspace_;  ///< The caller's.
};

}  // namespace tilepipe::python
