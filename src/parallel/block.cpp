// The public face of a parallel block.
#include <algorithm>

#include "core/refuse.hpp"
#include "parallel/executor.hpp"
#include "parallel/gpu_queues.hpp"

namespace tilepipe {

ParallelMlp::ParallelMlp(const MlpWeights& weights, const ParallelSetup& setup)
    : ParallelBlock(build(weights, setup, {})) {}

ParallelChain::ParallelChain(const ChainWeights& weights, const ParallelSetup& setup)
    : ParallelBlock(build(weights, setup, {})) {}

void ParallelBlock::operator()(const ParallelCall& call) const {
  run(*this, call, {});
}

Device ParallelBlock::device() const {
  return state_->team->device();
}

bool ParallelBlock::takes(DType dtype) const {
  return state_->has_16_bit_values ? dtype == state_->team->dtype : dtype <= DType::kFloat16;
}

const std::vector<StrategyChoice>& ParallelBlock::choices() const {
  return state_->team->choices;
}

const std::string& ParallelBlock::fallback_reason() const {
  return state_->team->verdict.fallback_reason;
}

std::vector<std::size_t> ParallelBlock::weight_bytes() const {
  const Team& team = *state_->team;
  std::vector<std::size_t> bytes(team.devices_asked_for);
  for (int i = 0; i < team.devices_asked_for; ++i)
    bytes[i] = state_->weights.bytes_on(team.home + i);
  return bytes;
}

void run(const ParallelBlock& block, const ParallelCall& call, const ParallelOverrides& overrides) {
  const ParallelBlock::State& state = block.state();
  const Team& team = *state.team;
  validate_tensors(state.operation, call.x, call.residual, call.out,
                   team.shape.layers().front().inputs, team.shape.layers().back().outputs);
  if (call.dtype && !block.takes(*call.dtype)) {
    refuse(state.operation, "the call's dtype is number {}, but must be the block's, {}",
           static_cast<int>(*call.dtype), name(team.dtype));
  }
  const ParallelPlan& chosen = plan_of(block, call.x.rows);
  const int micro_batches = overrides.micro_batches.value_or(chosen.micro_batches);
  if (micro_batches == chosen.micro_batches) {
    const auto tuned = team.library_choices.find(call.x.rows);
    return execute(
        state,
        {chosen, tuned == team.library_choices.end() ? gpu::CublasLtChoice{} : tuned->second}, call,
        overrides);
  }
  constexpr int kMostForcedBatches = 1024;
  if (micro_batches < 1 || micro_batches > kMostForcedBatches) {
    refuse(state.operation, "micro_batches is {}, but must be from 1 to {}", micro_batches,
           kMostForcedBatches);
  }
  execute(state,
          {make_parallel_plan(chosen.shape, chosen.topology, chosen.strategy, micro_batches)}, call,
          overrides);
}

const ParallelPlan& plan_of(const ParallelBlock& block, std::int64_t tokens) {
  const Team& team = *block.state().team;
  if (tokens > team.max_tokens) {
    refuse(block.state().operation, "x has {} tokens, but max_tokens is {}", tokens,
           team.max_tokens);
  }
  const auto choice =
      std::ranges::lower_bound(team.choices, tokens, {}, &StrategyChoice::most_tokens);
  return team.plans[choice - team.choices.begin()];
}

Execution execution_of(const ParallelBlock& block, int device) {
  const Team& team = *block.state().team;
  if (std::ranges::count(team.own_members(), device) == 0) {
    refuse(block.state().operation, "device is {}, but must be one that this process runs", device);
  }
  if constexpr (TILEPIPE_HAS_CUDA) {
    if (team.queues) return team.members[device].execution(stream_of(*team.queues, device));
  }
  return team.members[device].execution(nullptr);
}

}  // namespace tilepipe
