#pragma once

#include <cstdint>

#include "tilepipe/types.hpp"

namespace tilepipe::checkpoint {

/// The form of a model's MLP block, whatever the token count.
struct BlockShape {
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  Activation activation = Activation::kIdentity;
  bool gated = false;
  bool bias = false;
  /// Zero for a dense block. Otherwise the fields above describe one expert.
  int experts = 0;
  int top_k = 0;

  friend bool operator==(const BlockShape&, const BlockShape&) = default;
};

}  // namespace tilepipe::checkpoint
