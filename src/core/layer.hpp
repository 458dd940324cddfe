// The validated form of layer().
#pragma once

#include <memory>
#include <vector>

#include "core/experts.hpp"
#include "core/router.hpp"

namespace tilepipe {

struct PeerSums;

/// A Moe but for its shared expert. The experts have neither tokens nor choices yet.
struct RoutedExperts {
  Experts experts;
  Router router;
  std::optional<Layer> shared_gate;

  [[nodiscard]] Layer logits() const { return {.weight = router.weight, .bias = router.bias}; }
};

/// The parts are as in LayerArguments.
struct LayerCall {
  DType dtype = DType::kBFloat16;
  ConstMatrix x = {};
  std::optional<ConstMatrix> residual = std::nullopt;
  std::optional<Layer> out_proj = std::nullopt;
  std::optional<Norm> out_norm = std::nullopt;
  std::optional<Norm> norm = std::nullopt;
  std::optional<std::array<Layer, 2>> block = std::nullopt;  ///< Beside experts, the shared one.
  std::optional<Norm> block_norm = std::nullopt;
  std::optional<Norm> next_norm = std::nullopt;
  std::vector<Layer> next_proj = {};
  Matrix out = {};
  std::vector<Matrix> next_out = {};
  std::shared_ptr<const RoutedExperts> routed = nullptr;
  /// With these, the weights are shards, and the results of out_proj and the block are added up.
  const PeerSums* peers = nullptr;
};

/// Throws InvalidArgument.
LayerCall make_layer(const LayerArguments& arguments);

/// Its GEMMs but those of `routed`, as a chain's layers. They do not all feed one another.
Chain products_of(const LayerCall& call);

/// All as they are planned: the next projections as one, with the first one's format. The router
/// comes before the block, and the experts after it.
ChainShape planned_shape(const LayerCall& call);

/// Of the experts of a call that has some.
ExpertShape expert_shape(const LayerCall& call);

void validate_workspace(const LayerCall& call, const Workspace& workspace, std::size_t needed);

}  // namespace tilepipe
