// A checkpoint's block on a device, with `input`, which is [..., hidden]. Each weight is freed on
// the host as soon as it has been copied. The output has the input's shape, without padding.
#pragma once

#include "checkpoint/layer_weights.hpp"
#include "checkpoint/npy.hpp"
#include "measure/operation.hpp"

namespace tilepipe::cli {

Operation checkpoint_operation(Device device, checkpoint::BlockWeights weights,
                               const checkpoint::Array& input);
/// The tokens are routed on the host.
Operation checkpoint_operation(Device device, checkpoint::ExpertWeights weights,
                               const checkpoint::Array& input);

}  // namespace tilepipe::cli
