// Turns a chain, experts or a layer into the decode kernel's stages.
#pragma once

#include <vector>

#include "core/layer.hpp"
#include "core/quantized_weight.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe {

/// The expansions run first, then the copies before, the stages, and the copies after.
struct DecodeStages {
  Expansions expansions = {};
  std::vector<Copy> before = {};
  std::vector<DecodeStage> stages = {};
  std::vector<Copy> after = {};
  std::unique_ptr<DecodeExperts> experts = nullptr;
  std::unique_ptr<PeerSums> peers = nullptr;
};

/// The call's shape must fit the kernel. What they take of the workspace does not depend on the
/// plan, and never shrinks with more tokens.
DecodeStages decode_stages(const Chain& chain, const Plan& plan, Arena& arena,
                           const PeerSums* peers = nullptr);
DecodeStages decode_stages(const Experts& experts, const Plan& plan, Arena& arena);
DecodeStages decode_stages(const LayerCall& call, const Plan& plan, Arena& arena);

}  // namespace tilepipe
