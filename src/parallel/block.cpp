// The public face of a parallel block.
#include <algorithm>

#include "core/refuse.hpp"
#include "parallel/call.hpp"

namespace tilepipe {
namespace {

const ParallelPlan& chosen_plan(const ParallelBlock& block, std::int64_t tokens) {
  const Mesh& mesh = *block.state().mesh;
  if (tokens > mesh.max_tokens) {
    refuse(block.state().operation, "x has {} tokens, but max_tokens is {}", tokens,
           mesh.max_tokens);
  }
  const auto choice =
      std::ranges::lower_bound(mesh.choices, tokens, {}, &StrategyChoice::most_tokens);
  return mesh.plans[choice - mesh.choices.begin()];
}

}  // namespace

ParallelMlp::ParallelMlp(const MlpWeights& weights, const ParallelSetup& setup)
    : ParallelBlock(build(weights, setup, {})) {}

ParallelChain::ParallelChain(const ChainWeights& weights, const ParallelSetup& setup)
    : ParallelBlock(build(weights, setup, {})) {}

void ParallelBlock::operator()(const ParallelCall& call) const {
  try {
    run(*this, call, {});
  } catch (...) {
    note_refusal(*this);
    throw;
  }
}

Device ParallelBlock::device() const {
  return state_->mesh->device();
}

bool ParallelBlock::takes(DType dtype) const {
  return state_->has_16_bit_values ? dtype == state_->mesh->dtype : dtype <= DType::kFloat16;
}

const std::vector<StrategyChoice>& ParallelBlock::choices() const {
  return state_->mesh->choices;
}

const std::string& ParallelBlock::fallback_reason() const {
  return state_->mesh->capabilities.fallback_reason;
}

std::vector<std::size_t> ParallelBlock::weight_bytes() const {
  const Mesh& mesh = *state_->mesh;
  std::vector<std::size_t> bytes(mesh.devices_asked_for);
  for (int i = 0; i < mesh.devices_asked_for; ++i)
    bytes[i] = state_->weights.bytes_on(mesh.home + i);
  return bytes;
}

void note_refusal(const ParallelBlock& block) {
  ++block.state().mesh->refusals;
}

bool has_corrupt_link(const ParallelBlock& block) {
  return block.state().mesh->capabilities.has_corrupt_link;
}

void run(const ParallelBlock& block, const ParallelCall& call, const ParallelOverrides& overrides) {
  const ParallelBlock::State& state = block.state();
  const Mesh& mesh = *state.mesh;
  validate_tensors(state.operation, call.x, call.residual, call.out,
                   mesh.shape.layers().front().inputs, mesh.shape.layers().back().outputs);
  if (call.dtype && !block.takes(*call.dtype)) {
    refuse(state.operation, "the call's dtype is number {}, but must be the block's, {}",
           static_cast<int>(*call.dtype), name(mesh.dtype));
  }
  const ParallelPlan& chosen = chosen_plan(block, call.x.rows);
  const int micro_batches = overrides.micro_batches.value_or(chosen.micro_batches);
  constexpr int kMostForcedBatches = 1024;
  if (micro_batches < 1 || micro_batches > kMostForcedBatches) {
    refuse(state.operation, "micro_batches is {}, but must be from 1 to {}", micro_batches,
           kMostForcedBatches);
  }
  throw_if_missed(mesh.miss_scope);
  if (micro_batches == chosen.micro_batches) {
    const auto tuned = mesh.library_choices.find(call.x.rows);
    execute(state,
            {chosen, tuned == mesh.library_choices.end() ? gpu::CublasLtChoice{} : tuned->second},
            call, overrides);
  } else {
    execute(state,
            {make_parallel_plan(chosen.shape, chosen.topology, chosen.strategy, micro_batches)},
            call, overrides);
  }
  if (mesh.device().is_cpu()) throw_if_missed(mesh.miss_scope);
}

const ParallelPlan& plan_of(const ParallelBlock& block, std::int64_t tokens) {
  return plan_for(*block.state().mesh, chosen_plan(block, tokens), tokens);
}

Execution execution_of(const ParallelBlock& block, int device) {
  const Mesh& mesh = *block.state().mesh;
  if (std::ranges::count(mesh.local_devices(), device) == 0) {
    refuse(block.state().operation, "device is {}, but must be one that this process runs", device);
  }
  return mesh.devices[device].execution(mesh.queues->stream_of(device));
}

}  // namespace tilepipe
