// One Python call, validated and lowered to a chain, with the temporary tensors that it needs.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "api/dispatch.hpp"
#include "operands.hpp"
#include "scratch.hpp"

namespace tilepipe::python {

/// Runs validated work without the GIL. Unless a workspace is given, it takes one from torch, on
/// the device of the tensor `like`.
template <typename Work>
void run_in_workspace(const Work& work, Execution execution, const Overrides& overrides,
                      std::optional<Workspace> workspace, nb::handle like) {
  const Scratch scratch(workspace ? 0 : workspace_size(work, execution), execution, like);
  execution.workspace = workspace.value_or(scratch.workspace());
  const nb::gil_scoped_release released;
  run(work, execution, overrides);
}

/// The Python arguments of tilepipe.mlp. Those left out are None.
struct MlpObjects {
  nb::handle x, up, down, activation, gate, up_bias, gate_bias, down_bias, residual, norm_weight,
      norm_eps, out;
};

struct ChainObjects {
  nb::handle x, weights, activation, out;
};

class Call : public Operands {
 public:
  /// These throw TypeError or ValueError for bad arguments.
  Call(const MlpObjects& objects, const Options& options);
  Call(const ChainObjects& objects, const Options& options);

  // Moving keeps the arguments' views of the two vectors valid, and copying would not.
  Call(Call&&) = default;

  using Arguments = std::variant<MlpArguments, ChainArguments>;
  [[nodiscard]] const Arguments& arguments() const { return arguments_; }
  [[nodiscard]] const Chain& work() const { return chain_; }
  [[nodiscard]] const Execution& execution() const { return execution_; }

  /// Runs the call and returns its result. The workspace comes from torch unless one is given.
  nb::object run(const Overrides& overrides = {}, std::optional<Workspace> workspace = {});

 private:
  Call(std::string_view operation, nb::handle input, const Options& options);

  std::optional<ConstVector> bias(std::string_view argument, nb::handle object);

  Execution execution_;
  std::vector<ConstMatrix> weight_views_;
  std::vector<std::optional<ConstScales>> weight_scales_;
  Arguments arguments_;
  Chain chain_;
  nb::tuple weights_;
};

}  // namespace tilepipe::python
