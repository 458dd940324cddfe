// A staged chain with its intermediate results placed in the workspace.
#pragma once

#include <array>
#include <memory>

#include "core/arena.hpp"
#include "core/shape.hpp"
#include "plan/links.hpp"
#include "plan/schedule.hpp"

namespace tilepipe {

struct BoundChain {
  Chain chain;
  ChainShape shape;
  std::array<Matrix, kMaxLayers> outputs;
  float* partials;
  std::shared_ptr<const Links> links = nullptr;
  /// Of the layers that quantise their output.
  std::array<TokenScales, kMaxLayers> output_scales = {};
  TokenScales x_scales = {};

  /// Null if the layer reads x or the layer before it.
  [[nodiscard]] const Inlet* inlet(int layer) const {
    const bool has_one = links != nullptr && links->stages[layer].input.values.data != nullptr;
    return has_one ? &links->stages[layer].input : nullptr;
  }
  [[nodiscard]] std::span<const Outlet> outlets(int layer) const {
    return links == nullptr ? std::span<const Outlet>() : links->stages[layer].outlets;
  }
  /// What the last layer adds ahead of its activation: the links' addends, or the residual.
  [[nodiscard]] int addend_count() const {
    return links != nullptr ? static_cast<int>(links->addends.size()) : chain.residual ? 1 : 0;
  }
  [[nodiscard]] Inlet addend(int index) const {
    return links != nullptr ? links->addends[index] : Inlet{*chain.residual};
  }
  [[nodiscard]] ConstMatrix input(int layer) const {
    if (const Inlet* linked = inlet(layer)) return linked->values;
    return layer == 0 ? chain.x : ConstMatrix(outputs[layer - 1]);
  }
  [[nodiscard]] TokenScales input_scales(int layer) const {
    if (const Inlet* linked = inlet(layer)) return linked->scales;
    return layer == 0 ? x_scales : output_scales[layer - 1];
  }
};

/// Takes enough for any plan, so that tuning never changes the size that a caller must provide.
BoundChain bind_workspace(const Chain& chain, Arena& arena);
/// For a linked launch, whose `shape` no chain tells.
BoundChain bind_workspace(const Chain& chain, const ChainShape& shape, Arena& arena);

}  // namespace tilepipe
