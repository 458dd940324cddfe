// Lowers a call of a parallel block, and runs it.
#pragma once

#include "parallel/mesh.hpp"

namespace tilepipe {

/// A plan, with the choices that are tuned for it.
struct Variant {
  const ParallelPlan& plan;
  /// By the block's layers.
  gpu::CublasLtChoice library = {};
  /// While the block is built, a miss only rules a variant out.
  bool is_trial = false;
};

/// `plan`, or the one that takes its place for so few tokens.
const ParallelPlan& plan_for(const Mesh& mesh, const ParallelPlan& plan, std::int64_t tokens,
                             std::optional<DType> dtype = std::nullopt);

/// Runs a validated call, after the mesh's earlier ones.
void execute(const ParallelBlock::State& block, const Variant& variant, const ParallelCall& call,
             const ParallelOverrides& overrides = {});

/// What a device needs for a step with products, at this or any smaller token count.
std::size_t workspace_size(const ParallelPlan& plan, const Step& step, std::int64_t tokens,
                           Device device);

}  // namespace tilepipe
