#pragma once

#include <cstdint>
#include <filesystem>

#include "checkpoint/block_shape.hpp"
#include "checkpoint/weight_converter.hpp"

namespace tilepipe::checkpoint {

struct Projection {
  HostWeight weight;
  HostWeight bias;  ///< Empty if the block has none.
  /// The weight lies as [in, out], as the checkpoint has it, and not as [out, in].
  bool transposed = false;
};

/// One layer's MLP block in host memory.
struct BlockWeights {
  BlockShape shape;
  ReadFormats formats = {};
  Projection gate = {};  ///< Empty if the block has none.
  Projection up = {};
  Projection down = {};
};

/// One layer's mixture of experts in host memory, stacked as moe() takes it.
struct ExpertWeights {
  BlockShape shape;
  ReadFormats formats = {};
  /// The router scales each token's weights so that they add up to one.
  bool normalises = false;
  HostWeight router = {};  ///< [experts, hidden], never quantised.
  /// Zeros may widen these two beyond the shape's intermediate size.
  HostWeight gate_up = {};
  HostWeight down = {};
};

/// These two read one layer from a Hugging Face folder, and nothing of the others. Throws
/// FileError.
BlockWeights read_block_weights(const std::filesystem::path& folder, std::int64_t layer,
                                const ReadRequest& request);
ExpertWeights read_expert_weights(const std::filesystem::path& folder, std::int64_t layer,
                                  const ReadRequest& request);

}  // namespace tilepipe::checkpoint
