// A staged chain with its intermediate results placed in the workspace.
#pragma once

#include <array>

#include "core/arena.hpp"
#include "core/shape.hpp"
#include "plan/schedule.hpp"

namespace tilepipe {

struct BoundChain {
  const Chain& chain;
  ChainShape shape;
  std::array<Matrix, kMaxLayers> outputs;
  float* partials;

  [[nodiscard]] ConstMatrix input(int layer) const {
    return layer == 0 ? chain.x : ConstMatrix(outputs[layer - 1]);
  }
};

/// Takes enough for any plan, so that tuning never changes the size that a caller must provide.
BoundChain bind_workspace(const Chain& chain, Arena& arena);

}  // namespace tilepipe
