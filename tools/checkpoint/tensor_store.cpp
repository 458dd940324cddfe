#include "checkpoint/tensor_store.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <system_error>
#include <utility>

#include "checkpoint/file_error.hpp"
#include "checkpoint/json_file.hpp"

namespace tilepipe::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOnlyFile = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kAdapterConfig = "adapter_config.json";

/// True for a broken link too, which gets its own message when it is opened.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool stays_in_folder(const fs::path& shard) {
  return !shard.empty() && shard.is_relative() &&
         std::find(shard.begin(), shard.end(), "..") == shard.end();
}

/// The file or index that config.json names in place of the usual ones.
std::optional<fs::path> named_listing(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const nlohmann::json config = read_json_object(path);
  const nlohmann::json* member = find_member(config, "transformers_weights");
  if (member == nullptr) return std::nullopt;
  const std::string name = member->is_string() ? member->get<std::string>() : "";
  if ((name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")) &&
      stays_in_folder(name)) {
    return folder / name;
  }
  throw FileError(path, fmt::format("transformers_weights is {}, but must name a .safetensors or "
                                    ".safetensors.index.json file in its folder",
                                    quote(*member)));
}

fs::path find_listing(const fs::path& folder) {
  if (const std::optional<fs::path> named = named_listing(folder)) {
    if (is_listed(*named)) return *named;
    throw FileError(*named, "is missing, and transformers_weights in config.json names it");
  }
  for (const char* name : {kOnlyFile, kIndex}) {
    if (is_listed(folder / name)) return folder / name;
  }
  const bool pickled =
      is_listed(folder / "pytorch_model.bin") || is_listed(folder / "pytorch_model.bin.index.json");
  throw FileError(folder, fmt::format("has neither {} nor {}; {}", kOnlyFile, kIndex,
                                      pickled ? "convert pytorch_model.bin to safetensors"
                                              : "to read a variant, name its file as "
                                                "transformers_weights in config.json"));
}

std::map<std::string, std::string, std::less<>> read_index(const fs::path& path) {
  const nlohmann::json index = read_json_object(path);
  const nlohmann::json* weight_map = find_member(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object()) {
    throw FileError(path, "has no weight_map object");
  }
  std::map<std::string, std::string, std::less<>> shard_of_tensor;
  for (const auto& entry : weight_map->items()) {
    const nlohmann::json& shard = entry.value();
    if (!shard.is_string() || !stays_in_folder(shard.get<std::string>())) {
      throw FileError(path, fmt::format("maps '{}' to {}, which is not a file in its folder",
                                        entry.key(), quote(shard)));
    }
    shard_of_tensor.emplace(entry.key(), shard.get<std::string>());
  }
  return shard_of_tensor;
}

/// Weights, configs, tokenizers and code. Reports and arrays may lie beside them.
bool is_named_as_model_file(const fs::path& file) {
  static const std::set<fs::path> endings{".safetensors", ".bin",   ".pt", ".pth",
                                          ".gguf",        ".model", ".py", ".jinja"};
  const std::string name = file.filename();
  return endings.contains(file.extension()) ||
         std::ranges::any_of(
             std::array{"config.", ".index.", "tokenizer", "_tokens.json", "_tokens_map", "vocab.",
                        "merges."},
             [&](const char* part) { return name.find(part) != std::string::npos; });
}

}  // namespace

void refuse_adapter(const fs::path& folder) {
  if (!is_listed(folder / kAdapterConfig)) return;
  throw FileError(folder / kAdapterConfig,
                  "describes an adapter, which changes the weights; merge it with peft's "
                  "merge_and_unload() and save the model to a new folder");
}

std::vector<fs::path> files_of(const fs::path& folder) {
  std::set<fs::path> files;
  for (const char* name :
       {"config.json", "hf_quant_config.json", kOnlyFile, kIndex, kAdapterConfig})
    files.insert(folder / name);
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    if (is_named_as_model_file(file)) files.insert(file);
  }
  try {
    const fs::path listing = *files.insert(find_listing(folder)).first;
    if (listing.extension() == ".json") {
      for (const auto& [name, shard] : read_index(listing)) files.insert(folder / shard);
    }
  } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): most verbs need no weights.
  }
  return {files.begin(), files.end()};
}

TensorStore::TensorStore(fs::path folder) : folder_(std::move(folder)) {
  refuse_adapter(folder_);
  listing_ = find_listing(folder_);
  if (listing_.extension() == ".json") {
    shard_of_tensor_ = read_index(listing_);
    return;
  }
  const std::string only = listing_.lexically_relative(folder_);
  const SafetensorsFile& file = open_shards_.try_emplace(only, listing_).first->second;
  for (const auto& [name, info] : file.tensors()) shard_of_tensor_.emplace(name, only);
}

void TensorStore::require_true_index(std::span<const std::string> prefixes) const {
  std::set<std::string> shards;
  for (const auto& [name, shard] : shard_of_tensor_) shards.insert(shard);
  for (const std::string& shard : shards) {
    TensorTable tensors;
    try {
      tensors = SafetensorsFile(folder_ / shard).tensors();
    } catch (const FileError&) {
      continue;  // That is an error only once one of its tensors is asked for.
    }
    for (const auto& [name, info] : tensors) {
      const auto listed = shard_of_tensor_.find(name);
      const auto starts = [&name](const std::string& prefix) { return name.starts_with(prefix); };
      if (std::ranges::none_of(prefixes, starts) ||
          (listed != shard_of_tensor_.end() && listed->second == shard))
        continue;
      throw FileError(folder_ / shard,
                      fmt::format("holds '{}', but {} does not list it there; save the model again",
                                  name, listing_.filename().string()));
    }
  }
}

std::vector<std::string> TensorStore::names_with_prefix(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto entry = shard_of_tensor_.lower_bound(prefix);
       entry != shard_of_tensor_.end() && entry->first.starts_with(prefix); ++entry) {
    names.push_back(entry->first);
  }
  return names;
}

SafetensorsFile& TensorStore::file_of(std::string_view name) {
  const auto entry = shard_of_tensor_.find(name);
  if (entry == shard_of_tensor_.end()) {
    throw FileError(listing_, fmt::format("has no tensor '{}'", name));
  }
  const fs::path path = folder_ / entry->second;
  if (!is_listed(path)) {
    throw FileError(path, fmt::format("this shard is missing, and it holds '{}'", name));
  }
  return open_shards_.try_emplace(entry->second, path).first->second;
}

}  // namespace tilepipe::checkpoint
