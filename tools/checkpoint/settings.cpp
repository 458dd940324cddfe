#include "checkpoint/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <utility>

#include "checkpoint/families.hpp"
#include "checkpoint/file_error.hpp"
#include "checkpoint/json_file.hpp"
#include "checkpoint/tensor_store.hpp"

namespace tilepipe::checkpoint {

using nlohmann::json;

namespace {

/// Moves the members of an object that lies within the config to its top.
void take_over(json& config, json& nested) {
  if (!nested.is_object()) return;
  json members = std::move(nested);
  for (const auto& entry : members.items()) config[entry.key()] = std::move(entry.value());
}

}  // namespace

Settings::Settings(const std::filesystem::path& folder, std::int64_t layer)
    : path_(folder / "config.json"), layer_(layer) {
  if (!exists(path_)) refuse_adapter(folder);
  config_ = read_json_object(path_);
  if (const json* more = find_member(config_, "configuration_files"); more && !more->empty()) {
    refuse(
        "has configuration_files, so the config depends on the version of transformers; copy the "
        "one that you mean over it");
  }
  std::string family = text({"model_type"});
  // A model of several parts nests its language model's config, some of them twice.
  for (const char* key : {"thinker_config", "text_config", "llm_config", "language_config",
                          "decoder_config", "decoder"}) {
    if (!config_.contains(key) || !config_[key].is_object()) continue;
    config_ = json(std::move(config_[key]));
    if (const std::string own = text({"model_type"}, ""); !own.empty()) family = own;
  }
  take_over(config_, config_["ffn_config"]);
  if (json& blocks = config_["block_configs"];
      blocks.is_array() && std::cmp_less(layer, blocks.size()) && blocks[layer].is_object()) {
    take_over(config_, blocks[layer]["ffn"]);
  }
  // Its keys are the layers' numbers, padded with zeros to one length.
  if (json& layers = config_["per_layer_config"]; layers.is_object() && !layers.empty())
    take_over(config_, layers[fmt::format("{:0{}}", layer, layers.begin().key().size())]);
  add_family_settings(family, config_);
}

Settings::Found Settings::find(Keys keys) {
  for (const std::string_view key : keys) asked_.emplace(key);
  for (const std::string_view key : keys) {
    const json* value = find_member(config_, key);
    if (value == nullptr) continue;
    const bool is_per_layer = value->is_array() && std::cmp_less(layer_, value->size());
    return {key, is_per_layer ? &(*value)[layer_] : value};
  }
  return {};
}

std::int64_t Settings::size(Keys keys, std::optional<std::int64_t> fallback, std::int64_t least,
                            std::int64_t most) {
  const json* value = find(keys).value;
  if (value == nullptr && fallback) return *fallback;
  const double size = value != nullptr && value->is_number() ? value->get<double>() : -1;
  if (size < static_cast<double>(least) || size > static_cast<double>(most) ||
      size != std::floor(size)) {
    refuse(keys, fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<std::int64_t>(size);
}

double Settings::number(Keys keys, std::optional<double> fallback) {
  const json* value = find(keys).value;
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number()) refuse(keys, "a number");
  return value->get<double>();
}

bool Settings::flag(Keys keys, std::optional<bool> fallback) {
  const json* value = find(keys).value;
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_boolean()) refuse(keys, "true or false");
  return value->get<bool>();
}

std::string Settings::text(Keys keys, const std::optional<std::string>& fallback) {
  const json* value = find(keys).value;
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_string()) refuse(keys, "a string");
  return value->get<std::string>();
}

void Settings::refuse(Keys keys, std::string_view rule) {
  if (const auto [key, value] = find(keys); value != nullptr)
    refuse(fmt::format("{} is {}, and must be {}", key, quote(*value), rule));
  for (const std::string_view key : keys) {
    if (is_null(key)) refuse(fmt::format("{} is null or not finite, and must be {}", key, rule));
  }
  refuse(fmt::format("has no {}, which must be {}", fmt::join(keys, " or "), rule));
}

void Settings::refuse(const std::string& cause) const {
  throw FileError(path_, cause);
}

}  // namespace tilepipe::checkpoint
