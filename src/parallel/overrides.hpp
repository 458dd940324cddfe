// What tools and tests may force on a parallel block, and what they may ask of it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "plan/parallel_plan.hpp"
#include "program/prepared_call.hpp"

namespace tilepipe {

struct ParallelOverrides {
  std::optional<int> micro_batches = std::nullopt;
  /// For fused steps, by their index in the plan.
  std::map<int, Overrides> steps = {};
  /// This device sleeps ahead of its first step, and a third of its fused tiles sleep too.
  int slowed_device = -1;
  int delay_ns = 0;
  /// This device runs none of its fused steps.
  int omitted_device = -1;
  /// Submits each fused step ahead of the steps that it runs beside.
  bool consumers_first = false;
  /// Fills every scratch buffer with NaN first.
  bool poisons = false;
  /// Moves the link epoch here before the call.
  std::optional<std::uint32_t> epoch = std::nullopt;
};

/// Building with these makes partitions and CPU threads take the paths of separate GPUs.
struct BuildOverrides {
  /// x is copied to each device, and the caller's tensors count as out of the peers' reach.
  bool separate_memories = false;
  /// In a group, kTensor reduces by NCCL, or fails with NCCL's reason.
  bool needs_nccl = false;
  /// Later devices get streams of a higher priority.
  bool favours_consumers = false;
  /// So many of the first self-tests get a wrong value, as from a link that corrupts data.
  int corrupted_tests = 0;
};

ParallelBlock build(const MlpWeights& weights, const ParallelSetup& setup,
                    const BuildOverrides& overrides);
ParallelBlock build(const ChainWeights& weights, const ParallelSetup& setup,
                    const BuildOverrides& overrides);
void run(const ParallelBlock& block, const ParallelCall& call, const ParallelOverrides& overrides);

/// The others may have made the call that this rank could not. operator() notes that itself, and
/// the callers of run() do so here.
void note_refusal(const ParallelBlock& block);

/// Whether data came out wrong in a self-test, so that the block has fallen back.
bool has_corrupt_link(const ParallelBlock& block);
/// The plan that a call with this many tokens runs.
const ParallelPlan& plan_of(const ParallelBlock& block, std::int64_t tokens);
/// How the block's device of this index runs its steps: its memory, stream and share of SMs.
Execution execution_of(const ParallelBlock& block, int device);
/// The plan that a fused step takes there, unless one is forced.
Plan linked_plan(const ChainShape& shape, const Execution& execution);

}  // namespace tilepipe
