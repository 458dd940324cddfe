// A parallel block built from Python objects, and one call on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "operands.hpp"
#include "parallel/overrides.hpp"

namespace tilepipe::python {

struct Block;

/// The package's Python files have checked the types of these.
struct Setup {
  /// An int is a GPU's ordinal, or -1 for the CPU.
  std::vector<std::variant<int, Partition>> devices;
  std::optional<Group> group;
  std::string strategy;
  std::int64_t max_tokens;
  Options options;
  const Block* share_with;
  std::optional<BuildOverrides> overrides;
  std::optional<std::string> dtype;  ///< For a block that has no 16-bit tensor.
};

/// The weights of tilepipe.ParallelMlp. Those left out are None.
struct MlpWeightObjects {
  nb::handle up, down, activation, gate, up_bias, gate_bias, down_bias;
};

struct Block {
  ParallelBlock native;
  std::string_view operation;
  DType dtype;
  std::int64_t outputs;
  /// This process's device in a group.
  std::optional<int> rank;
  /// Stands in for weights that require grad, which the block does not keep. Null if none does.
  nb::object gradient_anchor;
};

/// These throw TypeError or ValueError for bad arguments.
Block build_mlp(const Setup& setup, const MlpWeightObjects& objects);
Block build_chain(const Setup& setup, nb::handle weights, nb::handle activation);

/// It must not outlive the block or its arguments.
class BlockCall : public Operands {
 public:
  BlockCall(const Block& block, nb::handle input, nb::handle residual, nb::handle out);

  nb::object run(const ParallelOverrides* overrides = nullptr);

 private:
  const ParallelBlock* block_;
  ParallelCall call_;
};

}  // namespace tilepipe::python
