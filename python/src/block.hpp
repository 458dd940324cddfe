// A parallel block built from Python objects, and one call on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "operands.hpp"
#include "parallel/overrides.hpp"

namespace tilepipe::python {

struct Block {
  ParallelBlock native;
  std::string operation;
  DType dtype;
  std::int64_t outputs;
  /// This process's device in a group.
  std::optional<int> rank;
  /// Stands in for weights that require grad, which the block does not keep. Null if none does.
  nb::object gradient_anchor;
};

/// A ParallelMlp or a ParallelChain. The package has checked the types of all but the weights and
/// the activation. Throws TypeError or ValueError for bad arguments.
Block build_block(const Arguments& given);

/// A list of partitions and ints. An int is a GPU's ordinal, or -1 for the CPU.
std::vector<Processor> read_devices(const Argument& given);

/// It must not outlive the block or its arguments.
class BlockCall : public Operands {
 public:
  BlockCall(const Block& block, nb::handle input, nb::handle residual, nb::handle out);

  nb::object run(const ParallelOverrides& overrides = {});

 private:
  const ParallelBlock* block_;
  ParallelCall call_;
};

}  // namespace tilepipe::python
