// How each supported architecture describes and stores its MLP block. Architectures are listed by
// name because others use the same tensor names for a block that computes something else.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace tilepipe::checkpoint {

/// A key of config.json, and what transformers assumes when it is absent.
template <typename Value>
struct Setting {
  std::string_view key;
  Value fallback;
};

enum class Storage : std::uint8_t {
  kSeparate,  ///< gate_proj, up_proj and down_proj.
  kMerged,    ///< gate_up_proj with the gate's rows first, and down_proj.
  kConv1d,    ///< c_fc and c_proj, stored as [in, out], with biases and no gate.
};

/// A softmax router over gated experts.
struct Router {
  /// The defaults of the count, which has two names, and of num_experts_per_tok. Zero if dense.
  int experts = 0;
  int top_k = 0;
  /// Otherwise it does so only if norm_topk_prob is set.
  bool always_normalises = false;
};

struct Layout {
  std::string_view model_type;
  Setting<std::int64_t> hidden;
  /// A fallback of zero means four times the hidden size.
  Setting<std::int64_t> intermediate;
  Setting<std::int64_t> layers;
  Setting<std::string_view> activation;
  /// What may precede "<layer>.mlp." in a tensor's name. It depends on the class that was saved.
  std::span<const std::string_view> layer_prefixes;
  Storage storage = Storage::kSeparate;
  /// The key that switches biases on, if the architecture has one.
  std::string_view bias_key = {};
  /// The object in config.json that holds the settings, if they are not at the top.
  std::string_view section = {};
  /// The model was trained with the tanh form, even where its config says "gelu".
  bool gelu_means_tanh = false;
  Router router = {};
};

std::span<const Layout> layouts();

}  // namespace tilepipe::checkpoint
