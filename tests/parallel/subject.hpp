// Random operands for a parallel block, and the check of its result.
#pragma once

#include <functional>
#include <string>

#include "measure/random_block.hpp"
#include "parallel/overrides.hpp"

namespace tilepipe {

inline constexpr std::array kStrategies{Strategy::kPipeline, Strategy::kMicroBatch,
                                        Strategy::kTensor, Strategy::kTensorPipelined,
                                        Strategy::kHybrid};

/// A gated block with biases and a residual, whose widths leave every shard uneven.
BlockSpec uneven_mlp(std::int64_t tokens);
BlockSpec chain_of(int layers, std::int64_t tokens);

class Subject {
 public:
  explicit Subject(const BlockSpec& spec, Device device = Device::cpu());

  /// For as many tokens as the spec has.
  [[nodiscard]] ParallelBlock build(ParallelSetup setup,
                                    const BuildOverrides& overrides = {}) const;
  [[nodiscard]] ParallelCall call(std::int64_t tokens) const;

  /// Runs the block on poisoned memory, and gives its error as a share of what is allowed.
  double error(const ParallelBlock& block, std::int64_t tokens, ParallelOverrides overrides = {});
  /// The same for whatever `work` leaves in the call's output.
  double error(const ParallelCall& call, const std::function<void()>& work);

  /// What the output holds now.
  [[nodiscard]] std::vector<float> output(std::int64_t tokens) const;

 private:
  BlockSpec spec_;
  RandomBlock data_;
};

std::vector<Processor> cpu_threads(int count);

/// What check() throws, or nothing.
std::string missed_deadline_text();

}  // namespace tilepipe
