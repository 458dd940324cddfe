#include "checkpoint/model_config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/json_file.hpp"
#include "checkpoint/settings.hpp"
#include "checkpoint/words.hpp"
#include "core/arithmetic.hpp"
#include "core/experts.hpp"

namespace tilepipe::checkpoint {
namespace {

using nlohmann::json;

// The names that transformers gives to each function.
constexpr auto kActivations = std::to_array<std::pair<std::string_view, Activation>>({
    {"silu", Activation::kSilu},
    {"swish", Activation::kSilu},
    {"gelu", Activation::kGelu},
    {"gelu_python", Activation::kGelu},
    {"gelu_new", Activation::kGeluTanh},
    {"gelu_fast", Activation::kGeluTanh},
    {"gelu_accurate", Activation::kGeluTanh},
    {"gelu_pytorch_tanh", Activation::kGeluTanh},
    {"gelu_python_tanh", Activation::kGeluTanh},
    {"relu", Activation::kRelu},
    {"relu2", Activation::kRelu2},
    {"linear", Activation::kIdentity},
});

constexpr auto kScores = std::to_array<std::pair<std::string_view, Score>>({
    {"softmax", Score::kSoftmax},
    {"sigmoid", Score::kSigmoid},
    {"sqrtsoftplus", Score::kSqrtSoftplus},
});

/// What the table of names gives for the setting.
auto read_choice(Settings& settings, Keys keys, const auto& table) {
  const std::string text = settings.text(keys, "");
  std::vector<std::string_view> known;
  for (const auto& [spelling, value] : table) {
    if (text == spelling) return value;
    known.push_back(spelling);
  }
  settings.refuse(keys, fmt::format("one of {}", fmt::join(known, ", ")));
}

/// All but the width and the bias.
BlockShape common_shape(Settings& settings) {
  if (settings.flag({"has_no_mlp"}, false)) settings.refuse("describes a model with no MLP block");
  const Keys keys = {"mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function",
                     "activation",     "ff_activation",     "afn"};
  BlockShape block{.hidden = settings.size({"hidden_size", "d_model", "n_embd"}),
                   .activation = read_choice(settings, keys, kActivations)};
  if (settings.flag({"gelu_means_tanh"}, false) && settings.text(keys) == "gelu")
    block.activation = Activation::kGeluTanh;
  // Gates go with SiLU, and with the key that Gemma brought in.
  block.gated = settings.flag(
      {"gated"}, block.activation == Activation::kSilu || settings.has({"hidden_activation"}));
  return block;
}

std::int64_t scaled_width(std::int64_t width, double factor, std::int64_t multiple) {
  const double scaled = std::clamp(factor * static_cast<double>(width), 0.0, 0x1p28);
  return round_up(static_cast<std::int64_t>(scaled), multiple);
}

std::int64_t dense_width(Settings& settings, const BlockShape& block) {
  const Keys keys = {"dense_intermediate_size",
                     "prefix_dense_intermediate_size",
                     "intermediate_size_mlp",
                     "block_ff_dim",
                     "intermediate_size",
                     "decoder_ffn_dim",
                     "ffn_dim",
                     "ffn_hidden_size",
                     "n_inner",
                     "d_inner",
                     "dff"};
  // Nemotron-NAS and LFM2 state the width that the block would have without a gate.
  if (settings.has({"ffn_mult"}))
    return scaled_width(block.hidden, 2 * settings.number({"ffn_mult"}) / 3, 256);
  if (!block.gated && !settings.has(keys))
    return settings.size({"intermediate_multiple_size"}, 4) * block.hidden;
  // Without experts, Granite's shared expert is the whole block.
  if (settings.size({"num_local_experts"}, 1, 0) == 0 && settings.has({"shared_intermediate_size"}))
    return settings.size({"shared_intermediate_size"});
  const std::int64_t width = settings.size(keys);
  if (settings.flag({"block_auto_adjust_ff_dim"}, false)) {
    if (!settings.has({"block_ffn_dim_multiplier"})) return 2 * width / 3;
    return scaled_width(2 * width / 3, settings.number({"block_ffn_dim_multiplier"}),
                        settings.size({"block_multiple_of"}));
  }
  if (settings.flag({"width_counts_gate_and_up"}, false)) return width / 2;
  if (!settings.flag({"use_double_wide_mlp"}, false)) return width;
  const std::int64_t first_wide =
      settings.size({"num_hidden_layers"}) - settings.size({"num_kv_shared_layers"}, 0, 0);
  return first_wide > 0 && settings.layer() >= first_wide ? 2 * width : width;
}

/// A dense model's config may count experts that no layer has.
bool has_only_dense_layers(Settings& settings) {
  const auto lists = [&](const char* key, const char* kind) {
    const json* kinds = find_member(settings.all(), key);
    return kinds != nullptr && std::find(kinds->begin(), kinds->end(), kind) != kinds->end();
  };
  return !settings.flag({"enable_moe_block", "is_moe"}, true) ||
         (lists("layers_block_type", "mlp") && !lists("layers_block_type", "moe")) ||
         (lists("mlp_layer_types", "dense") && !lists("mlp_layer_types", "sparse") &&
          !lists("mlp_layer_types", "moe"));
}

void read_groups(Settings& settings, int experts, RouterRule& rule) {
  const Keys keys = {"n_group", "num_expert_group"};
  if (settings.is_null("n_group") || settings.text({"topk_method"}, "") == "greedy") return;
  rule.groups = static_cast<int>(settings.size(keys, {}, 1, experts));
  if (rule.groups == 1) return;
  if (experts % rule.groups != 0) settings.refuse(keys, fmt::format("a divisor of {}", experts));
  const int fewest = ceil_div(rule.top_k, experts / rule.groups);
  rule.top_groups = static_cast<int>(settings.size({"topk_group"}, {}, fewest, rule.groups));
  const std::string method = settings.text({"topk_method"}, "");
  if (method == "group_limited_greedy") {
    rule.group_leaders = 1;
  } else if (method != "noaux_tc") {
    settings.refuse({"topk_method"}, "one of greedy, group_limited_greedy, noaux_tc");
  }
}

/// Whether the value is null, false or `neutral`, or a list of such.
bool changes_nothing(const json& value, int neutral) {
  const auto is_neutral = [&](const json& each) {
    return each.is_null() || each == false || each == neutral;
  };
  return std::all_of(value.begin(), value.end(), is_neutral);
}

}  // namespace

BlockShape read_main_block(const std::filesystem::path& folder) {
  Settings settings(folder, 0);
  const std::optional<BlockShape> experts = expert_block(settings);
  return experts && experts->experts > 1 ? *experts : dense_block(settings);
}

void require_layer(Settings& settings) {
  const Keys keys = {"decoder_layers", "num_decoder_layers", "num_hidden_layers",
                     "n_layer",        "n_layers",           "num_layers"};
  if (!settings.has(keys) && !settings.is_null("num_hidden_layers")) return;
  if (const std::int64_t layers = settings.size(keys); settings.layer() >= layers) {
    settings.refuse(
        fmt::format("has no layer {}; its layers are 0 to {}", settings.layer(), layers - 1));
  }
}

BlockShape dense_block(Settings& settings) {
  BlockShape block = common_shape(settings);
  block.intermediate = dense_width(settings, block);
  if (block.intermediate == 0) settings.refuse("describes a block of no width");
  block.bias = declared_bias(settings).value_or(!block.gated);
  return block;
}

std::optional<BlockShape> expert_block(Settings& settings) {
  if (has_only_dense_layers(settings)) return std::nullopt;
  const Keys count = {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"};
  if (settings.number(count, 0) == 0) return std::nullopt;
  BlockShape block = common_shape(settings);
  block.hidden = settings.size({"moe_latent_size", "routed_expert_hidden_size"}, block.hidden);
  block.intermediate = settings.size(
      {"moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size", "ffn_hidden_size"});
  block.bias = settings.flag({"experts_have_bias"}, false);
  block.experts = static_cast<int>(settings.size(count, {}, 1, kMaxExperts));
  block.top_k = static_cast<int>(
      settings.size({"num_experts_per_tok", "num_experts_per_token", "experts_per_token",
                     "top_k_experts", "moe_top_k", "moe_topk", "moe_k"}));
  if (block.top_k > block.experts) {
    settings.refuse(fmt::format("gives each token {} experts, but there are only {} experts",
                                block.top_k, block.experts));
  }
  return block;
}

std::optional<bool> declared_bias(Settings& settings) {
  const Keys keys = {"mlp_bias", "use_bias", "enable_bias", "add_bias_linear", "bias"};
  return settings.has(keys) ? std::optional(settings.flag(keys)) : std::nullopt;
}

std::optional<bool> declared_shared_expert(Settings& settings) {
  const Keys keys = {"n_shared_experts",         "num_shared_experts",
                     "moe_num_shared_experts",   "shared_expert_intermediate_size",
                     "shared_intermediate_size", "share_expert_dim"};
  return settings.has(keys) ? std::optional(settings.number(keys) > 0) : std::nullopt;
}

GateClamp read_clamp(Settings& settings, bool of_experts) {
  // Families clamp in different ways, so a limit alone is left to refuse_unknown_effects().
  if (!settings.has({"swiglu_up_offset"})) return {};
  const auto positive = [&](std::string_view key) {
    const auto value = static_cast<float>(settings.number({key}));
    if (value <= 0) settings.refuse({key}, "positive");
    return value;
  };
  const GateClamp clamp{positive("swiglu_limit"), positive("swiglu_alpha"),
                        static_cast<float>(settings.number({"swiglu_up_offset"}))};
  return of_experts || !settings.flag({"clamps_only_experts"}, false) ? clamp : GateClamp{};
}

RouterRule read_router(Settings& settings, const BlockShape& block) {
  if (const std::string why = settings.text({"unsupported_experts"}, ""); !why.empty())
    settings.refuse(fmt::format("describes experts that {}, which run cannot compute", why));
  const Keys scoring = {"scoring_func", "expert_selection_fn"};
  if (!settings.has(scoring)) {
    settings.refuse(
        "describes experts whose router run does not know, and has no scoring_func; "
        "bench and tune need no router");
  }
  // Null means none, but the default of an absent key differs by family.
  const auto no_scale =
      settings.is_null("routed_scaling_factor") ? std::optional(1.0) : std::nullopt;
  RouterRule rule{.score = read_choice(settings, scoring, kScores),
                  .top_k = block.top_k,
                  // Cohere takes the softmax of the chosen logits alone.
                  .normalises = settings.text({"expert_selection_fn"}, "") == "softmax" ||
                                settings.flag({"norm_topk_prob", "moe_renormalize"}),
                  .scale = static_cast<float>(settings.number(
                      {"routed_scaling_factor", "route_scale", "router_scaling_factor",
                       "moe_routed_scaling_factor", "moe_router_scaling_factor"},
                      no_scale)),
                  .weighs_input = settings.flag({"moe_apply_router_weight_on_input"}, false)};
  read_groups(settings, block.experts, rule);
  if (rule.weighs_input && rule.top_k > 1)
    settings.refuse({"num_experts_per_tok"}, "1 where the router weighs an expert's input");
  const Keys joins = {"shared_expert_combination_strategy"};
  if (declared_shared_expert(settings) == true && settings.text(joins, "sum") != "sum") {
    if (settings.text(joins) != "average") settings.refuse(joins, "sum or average");
    rule.scale /= 2;
    rule.shared_scale /= 2;
  }
  return rule;
}

void refuse_unknown_effects(const Settings& settings, bool of_experts) {
  for (const auto& entry : settings.all().items()) {
    const std::string& key = entry.key();
    const bool is_of_block = mentions(key, {"moe", "expert", "rout"})
                                 ? of_experts
                                 : mentions(key, {"mlp", "ffn", "glu", "activation", "act_"});
    if (!is_of_block || settings.was_asked(key) || mentions(key, {"loss", "init", "dim"})) continue;
    const json* value = &entry.value();
    const bool caps = mentions(key, {"limit", "clamp", "clip", "softcap", "sparsity"});
    if (!caps && !mentions(key, {"multiplier", "scal", "alpha", "beta"})) continue;
    if (caps && value->is_array() && std::cmp_less(settings.layer(), value->size()))
      value = &(*value)[settings.layer()];
    if (changes_nothing(*value, caps ? 0 : 1)) continue;
    settings.refuse(
        fmt::format("has {} ({}), which may change the block in a way that run does "
                    "not compute",
                    key, quote(*value)));
  }
}

}  // namespace tilepipe::checkpoint
