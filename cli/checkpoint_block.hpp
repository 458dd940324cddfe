#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/block_weights.hpp"
#include "checkpoint/npy.hpp"
#include "core/chain.hpp"
#include "cuda/memory.hpp"

namespace tilepipe::cli {

struct DeviceWeight {
  ConstMatrices view;
  std::optional<ConstScales> scales;
};

/// Copies the weight to new `buffers`, and frees its memory on the host.
DeviceWeight move_to(Device device, checkpoint::HostWeight& weight, std::vector<Buffer>& buffers);

/// A checkpoint's block, its input and its output, on a device.
class CheckpointBlock {
 public:
  /// `input` is [..., hidden]. Each host tensor is freed as soon as it has been copied.
  CheckpointBlock(Device device, checkpoint::BlockWeights weights, checkpoint::Array input);

  [[nodiscard]] const Chain& chain() const { return chain_; }
  /// Waits for the device. The result has the input's shape.
  [[nodiscard]] checkpoint::Array output() const;

 private:
  std::vector<std::int64_t> shape_;
  Buffer out_;
  std::vector<Buffer> operands_;
  Chain chain_;
};

}  // namespace tilepipe::cli
