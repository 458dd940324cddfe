// Runs a random block on several devices, as a candidate of the harness.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "measure/harness.hpp"
#include "parallel/overrides.hpp"

namespace tilepipe {

/// Builds an MLP block from the weights of two layers, and a chain from any other number.
ParallelBlock build_from(const Chain& chain, const ParallelSetup& setup,
                         const BuildOverrides& overrides = {});

/// What the block runs at this token count.
StrategyChoice choice_at(const ParallelBlock& block, std::int64_t tokens);

/// A parallel block for each weight set. They share one workspace, as a model's blocks do.
class StrategyBlocks {
 public:
  /// `setup.max_tokens` is at most the random block's token count.
  StrategyBlocks(const RandomBlock& data, ParallelSetup setup);

  [[nodiscard]] const ParallelBlock& front() const { return blocks_.front(); }
  /// `harness` has the random block's chain_operation() at this token count.
  [[nodiscard]] Candidate record(const Harness& harness, std::int64_t tokens,
                                 const ParallelOverrides& overrides = {}) const;

 private:
  RandomBlock data_;
  std::vector<ParallelBlock> blocks_;
};

/// What makes a call record the tasks of its fused steps, each on its own device.
struct ParallelProbe {
  ParallelProbe(const ParallelBlock& block, std::int64_t tokens);

  ParallelOverrides overrides;
  /// By device, for those that have a fused step.
  std::map<int, TraceBuffer> buffers;
  std::map<int, std::vector<std::string>> plans;
};

}  // namespace tilepipe
