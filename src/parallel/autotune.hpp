// Decides by measurement what a new mesh runs for each range of token counts.
#pragma once

#include "parallel/mesh.hpp"

namespace tilepipe {

/// Replaces the mesh's candidate plans with its choices, alike on all ranks. On a GPU it runs the
/// block even if there is nothing to choose, which loads its kernels and NCCL's connections.
void choose_plans(const ParallelBlock::State& block, Ranks& ranks);

}  // namespace tilepipe
