// A chain as cuBLASLt calls: the fallback route, and the baseline of the benchmarks.
#pragma once

#include <array>
#include <cstddef>

#include "core/chain.hpp"

namespace tilepipe::gpu {

/// How many candidates the heuristic is asked for.
inline constexpr int kCublasLtCandidates = 8;

/// For each layer, which of the heuristic's candidates runs. Zero is its first choice.
using CublasLtChoice = std::array<int, kMaxLayers>;

/// The chain's operands must have been staged (core/passes.hpp), and its GPU be current.
/// With a residual, its last layer has neither a gate nor an activation.
std::size_t cublaslt_workspace_size(const Chain& chain);
void run_cublaslt(const Chain& chain, const Execution& execution, const CublasLtChoice& choice);

/// Whether the library can be loaded.
bool has_cublaslt();

}  // namespace tilepipe::gpu
