// Finds a layer's block among the names of a checkpoint's tensors, whatever the family.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensor_store.hpp"

namespace tilepipe::checkpoint {

/// What a block calls its projections.
struct Spelling {
  std::string_view gate;  ///< Empty if there is none, or `up` holds it.
  std::string_view up;
  std::string_view down;
  /// `up` has the gate's rows first.
  bool is_merged = false;

  [[nodiscard]] bool is_gated() const { return is_merged || !gate.empty(); }
};

struct Projections {
  std::string prefix;
  Spelling spelling;
};

struct ExpertNames {
  /// If the experts lie one by one, each one's number and a dot follow the prefix.
  Projections projections;
  bool are_stacked = false;
  std::string router = {};
  /// These are empty if the block has no such tensor.
  std::string router_bias = {};
  std::string choice_bias = {};
  std::string shared_gate = {};
};

struct BlockNames {
  std::string layer;  ///< Such as "model.layers.3.".
  /// Every tensor with one of these prefixes is part of the block.
  std::vector<std::string> modules = {};
  /// The projections lie in the layer itself, among its other tensors.
  bool is_loose = false;
  std::optional<ExpertNames> experts = std::nullopt;
  /// The whole block, or the experts' shared one.
  std::optional<Projections> dense = std::nullopt;
};

/// What the config leads one to expect.
struct NameHints {
  bool has_experts = false;
  /// A block that lacks its gate's tensor must not pass for one that has no gate.
  bool gated = false;
  /// "gate.bias" is the bias that only chooses.
  bool gate_bias_chooses = false;
};

/// Throws FileError unless the language model's layer has exactly one block.
BlockNames find_block(const TensorStore& store, std::int64_t layer, const NameHints& hints);

}  // namespace tilepipe::checkpoint
