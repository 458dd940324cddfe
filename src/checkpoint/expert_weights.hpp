#pragma once

#include <cstdint>
#include <filesystem>

#include "checkpoint/block_shape.hpp"
#include "checkpoint/weight_converter.hpp"

namespace tilepipe::checkpoint {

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

/// As read_block_weights(), for a model that has experts.
ExpertWeights read_expert_weights(const std::filesystem::path& folder, std::int64_t layer,
                                  const ReadRequest& request);

}  // namespace tilepipe::checkpoint
