#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "checkpoint/block_shape.hpp"
#include "checkpoint/router.hpp"
#include "checkpoint/weight_converter.hpp"

namespace tilepipe::checkpoint {

struct Projection {
  HostWeight weight;
  HostWeight bias;  ///< Empty if the block has none. Experts have a row each.
  /// The weight lies as [in, out], as the checkpoint has it, and not as [out, in].
  bool transposed = false;
};

/// A dense block in host memory. Its input must be put in the column order of up, if that has one.
struct BlockWeights {
  BlockShape shape;
  GateClamp clamp = {};
  Projection gate = {};  ///< Empty if the block has none.
  Projection up = {};
  Projection down = {};
};

/// Routed experts in host memory, stacked as moe() takes them.
struct ExpertWeights {
  BlockShape shape;
  GateClamp clamp = {};
  bool interleaved = false;
  HostRouter router = {};
  /// Zeros may widen these two beyond the shape's intermediate size. Neither is transposed.
  Projection gate_up = {};
  Projection down = {};
};

/// It has at least one of the two. With both, the dense block is the shared expert.
struct LayerWeights {
  std::optional<ExpertWeights> experts = std::nullopt;
  std::optional<BlockWeights> dense = std::nullopt;
  ReadFormats formats = {};

  [[nodiscard]] const BlockShape& shape() const {
    return experts ? experts->shape : dense.value().shape;
  }
};

/// Reads one layer's block from a Hugging Face folder, and nothing of the others. Throws FileError,
/// also for a block that tilepipe would not compute exactly.
LayerWeights read_layer_weights(const std::filesystem::path& folder, std::int64_t layer,
                                const ReadRequest& request);

}  // namespace tilepipe::checkpoint
