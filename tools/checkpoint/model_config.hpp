#pragma once

#include <cstdint>
#include <filesystem>

#include "checkpoint/block_shape.hpp"
#include "checkpoint/layouts.hpp"

namespace tilepipe::checkpoint {

/// What a Hugging Face folder's config.json says about its MLP blocks.
struct ModelConfig {
  Layout layout;
  BlockShape block;
  std::int64_t layers = 0;
  /// The router scales each token's weights so that they add up to one.
  bool normalises_routing = false;
};

/// Throws FileError, also for an architecture whose block tilepipe would not compute exactly.
ModelConfig read_model_config(const std::filesystem::path& folder);

}  // namespace tilepipe::checkpoint
