// A checkpoint's block on a device. Each weight is freed on the host as soon as it has been copied.
#pragma once

#include <vector>

#include "checkpoint/layer_weights.hpp"
#include "checkpoint/npy.hpp"
#include "measure/operation.hpp"

namespace tilepipe::cli {

/// One call. Its output has the input's shape, without padding.
struct BlockPart {
  checkpoint::BlockShape shape;
  Operation operation;
  /// For a shared expert: what each token's output counts in the sum of the parts.
  std::vector<float> token_weights = {};
};

/// The dense block or the routed experts, and then any shared expert. `input` is [..., hidden], and
/// its tokens are routed on the host.
std::vector<BlockPart> checkpoint_parts(Device device, checkpoint::LayerWeights weights,
                                        const checkpoint::Array& input);

}  // namespace tilepipe::cli
