#include "checkpoint/model_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/file_error.hpp"
#include "checkpoint/json_file.hpp"
#include "checkpoint/tensor_store.hpp"
#include "core/experts.hpp"

namespace tilepipe::checkpoint {
namespace {

using nlohmann::json;
using Path = std::filesystem::path;

constexpr std::int64_t kLargestSize = 1 << 28;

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

void refuse_unknown_experts(const Path& path, const json& config) {
  const json* model_type = find_member(config, "model_type");
  std::vector<std::string_view> known;
  for (const Layout& layout : layouts()) {
    if (layout.router.experts == 0) continue;
    if (model_type != nullptr && *model_type == json(layout.model_type)) return;
    known.push_back(layout.model_type);
  }
  for (const char* key : {"num_local_experts", "num_experts", "n_routed_experts"}) {
    const json* experts = find_member(config, key);
    if (experts == nullptr || !experts->is_number() || experts->get<double>() <= 1) continue;
    throw FileError(path, fmt::format("describes a mixture-of-experts model ({} is {}), whose "
                                      "model_type must be one of {}",
                                      key, quote(*experts), fmt::join(known, ", ")));
  }
}

const Layout& find_layout(const Path& path, const json& config) {
  const json* model_type = find_member(config, "model_type");
  if (model_type == nullptr) throw FileError(path, "has no model_type to name its architecture");
  std::vector<std::string_view> known;
  for (const Layout& layout : layouts()) {
    if (model_type->is_string() && model_type->get<std::string>() == layout.model_type) {
      return layout;
    }
    known.push_back(layout.model_type);
  }
  throw FileError(path, fmt::format("unknown architecture: model_type is {}, and must be one of {}",
                                    quote(*model_type), fmt::join(known, ", ")));
}

std::int64_t read_size(const Path& path, const json& config, Setting<std::int64_t> setting,
                       std::int64_t most = kLargestSize) {
  const json* value = find_member(config, setting.key);
  if (value == nullptr) {
    // Null, which NaN is read as too, is a value only of a size that follows from the others.
    if (setting.fallback == 0 || !config.contains(std::string(setting.key)))
      return setting.fallback;
    throw FileError(
        path, fmt::format("{} is null or not finite, and must be a whole number", setting.key));
  }
  const double size = value->is_number() ? value->get<double>() : 0;
  if (size < 1 || size > static_cast<double>(most) || size != std::floor(size)) {
    throw FileError(path, fmt::format("{} is {}, and must be a whole number from 1 to {}",
                                      setting.key, quote(*value), most));
  }
  return static_cast<std::int64_t>(size);
}

Activation read_activation(const Path& path, const json& config, const Layout& layout) {
  const Setting<std::string_view>& setting = layout.activation;
  const json fallback = setting.fallback;
  const json* member = find_member(config, setting.key);
  const json& value = member != nullptr ? *member : fallback;
  if (layout.gelu_means_tanh && value == "gelu") return Activation::kGeluTanh;
  std::vector<std::string_view> known;
  for (const auto& [spelling, activation] : kActivations) {
    if (value.is_string() && value.get<std::string>() == spelling) return activation;
    known.push_back(spelling);
  }
  throw FileError(path, fmt::format("unsupported activation: {} is {}, and must be one of {}",
                                    setting.key, quote(value), fmt::join(known, ", ")));
}

bool read_switch(const Path& path, const json& config, Setting<bool> setting) {
  const json* value = setting.key.empty() ? nullptr : find_member(config, setting.key);
  if (value == nullptr) return setting.fallback;
  if (!value->is_boolean()) {
    throw FileError(path,
                    fmt::format("{} is {}, and must be true or false", setting.key, quote(*value)));
  }
  return value->get<bool>();
}

void read_router(const Path& path, const json& config, ModelConfig& model) {
  const Router& router = model.layout.router;
  const char* key =
      find_member(config, "num_experts") != nullptr ? "num_experts" : "num_local_experts";
  BlockShape& block = model.block;
  block.experts = static_cast<int>(read_size(path, config, {key, router.experts}, kMaxExperts));
  block.top_k = static_cast<int>(read_size(path, config, {"num_experts_per_tok", router.top_k}));
  if (block.top_k > block.experts) {
    throw FileError(path, fmt::format("num_experts_per_tok is {}, but there are only {} experts",
                                      block.top_k, block.experts));
  }
  model.normalises_routing =
      router.always_normalises || read_switch(path, config, {"norm_topk_prob", false});
}

[[noreturn]] void refuse_quantization(const Path& path, std::string_view setting,
                                      std::string_view rule) {
  throw FileError(path, fmt::format("describes a quantised checkpoint that cannot be read ({}); {}",
                                    setting, rule));
}

/// An absent setting passes. Each choice is JSON text.
void require_setting(const Path& path, const json& settings, std::string_view key,
                     std::initializer_list<std::string_view> choices) {
  const json* value = find_member(settings, key);
  if (value == nullptr) return;
  const auto is_chosen = [&](std::string_view choice) { return *value == json::parse(choice); };
  if (std::ranges::any_of(choices, is_chosen)) return;
  refuse_quantization(path, fmt::format("{} {}", key, quote(*value)),
                      fmt::format("it must be {}", fmt::join(choices, " or ")));
}

void check_compressed_tensors(const Path& path, const json& settings) {
  if (const json* sparsity = find_member(settings, "sparsity_config")) {
    require_setting(path, *sparsity, "format", {R"("dense")"});
  }
  const json* transforms = find_member(settings, "transform_config");
  if (transforms != nullptr && !transforms->empty()) {
    refuse_quantization(path, "transform_config", "rotations change what the block computes");
  }
  const json* groups = find_member(settings, "config_groups");
  if (groups == nullptr) return;
  for (const json& group : *groups) {
    const json* weights = find_member(group, "weights");
    if (weights == nullptr) continue;
    require_setting(path, *weights, "type", {R"("float")"});
    require_setting(path, *weights, "num_bits", {"8"});
    require_setting(path, *weights, "symmetric", {"true"});
    require_setting(path, *weights, "block_structure", {"[128,128]", R"("128x128")"});
    require_setting(path, *weights, "group_size", {"32", "-1"});
  }
}

/// Only FP8 can be read. Which weights are FP8, and how, the tensors tell themselves.
void refuse_other_quantization(const Path& path, const json& config) {
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    const json* settings = find_member(config, key);
    if (settings == nullptr || settings->empty()) continue;
    if (find_member(*settings, "quant_method") == nullptr &&
        (!settings->is_object() || !settings->contains("quant_algo"))) {
      refuse_quantization(path, key, "it names neither a quant_method nor a quant_algo");
    }
    require_setting(
        path, *settings, "quant_method",
        {R"("fp8")", R"("mxfp8")", R"("fbgemm_fp8")", R"("compressed-tensors")", R"("modelopt")"});
    require_setting(path, *settings, "quant_algo",
                    {R"("FP8")", R"("FP8_PER_CHANNEL_PER_TOKEN")", R"("FP8_PB_WO")", R"("MXFP8")"});
    require_setting(path, *settings, "weight_block_size", {"[128,128]", "[1,32]"});
    check_compressed_tensors(path, *settings);
  }
}

}  // namespace

ModelConfig read_model_config(const Path& folder) {
  const Path path = folder / "config.json";
  if (!exists(path)) refuse_adapter(folder);
  const json whole = read_json_object(path);
  if (const json* others = find_member(whole, "configuration_files"); others && !others->empty()) {
    throw FileError(path,
                    "has configuration_files, so the config depends on the version of "
                    "transformers; copy the one that you mean over it");
  }
  for (const json* part : {&whole, find_member(whole, "text_config")}) {
    if (part == nullptr) continue;
    refuse_unknown_experts(path, *part);
    refuse_other_quantization(path, *part);
  }
  // Only this file may tell of ModelOpt.
  if (const Path beside = folder / "hf_quant_config.json"; exists(beside))
    refuse_other_quantization(beside, read_json_object(beside));
  const Layout& layout = find_layout(path, whole);
  const json* config = layout.section.empty() ? &whole : find_member(whole, layout.section);
  if (config == nullptr || !config->is_object()) {
    throw FileError(path, fmt::format("has no {} object", layout.section));
  }
  BlockShape block{
      .hidden = read_size(path, *config, layout.hidden),
      .intermediate = read_size(path, *config, layout.intermediate),
      .activation = read_activation(path, *config, layout),
      .gated = layout.storage != Storage::kConv1d,
      .bias = read_switch(path, *config, {layout.bias_key, layout.storage == Storage::kConv1d})};
  if (block.intermediate == 0) block.intermediate = 4 * block.hidden;
  ModelConfig model{layout, block, read_size(path, *config, layout.layers)};
  if (layout.router.experts > 0) read_router(path, *config, model);
  return model;
}

}  // namespace tilepipe::checkpoint
