// One rank's shards of a layer, with the all-reduces inside the launch (plan/peer_sums.hpp).
#pragma once

#include "core/layer.hpp"
#include "parallel/peer_group.hpp"

namespace tilepipe {

/// What the PeerGroup of so many ranks must have.
std::size_t summed_layer_bytes(int ranks);

/// The call's plan, if it can run so.
std::optional<Plan> summed_layer_plan(const LayerCall& call, const Execution& execution, int ranks);

/// Every rank's call must have a plan, and with experts the same, or they might choose differently.
/// All give it the same `number`, and other calls another.
void run_summed_layer(const PeerGroup& group, LayerCall call, Execution execution,
                      std::uint32_t number, const WorkspaceSource& allocate);

}  // namespace tilepipe
