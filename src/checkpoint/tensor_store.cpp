#include "checkpoint/tensor_store.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "checkpoint/file_error.hpp"
#include "checkpoint/json_file.hpp"

namespace tilepipe::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOnlyFile = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

/// True for a broken link too, which gets its own message when it is opened.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool stays_in_folder(const fs::path& shard) {
  return !shard.empty() && shard.is_relative() &&
         std::find(shard.begin(), shard.end(), "..") == shard.end();
}

[[noreturn]] void refuse_folder_without_weights(const fs::path& folder) {
  const bool pickled =
      is_listed(folder / "pytorch_model.bin") || is_listed(folder / "pytorch_model.bin.index.json");
  throw FileError(folder, fmt::format("has neither {} nor {}{}", kOnlyFile, kIndex,
                                      pickled ? "; convert pytorch_model.bin to safetensors" : ""));
}

}  // namespace

TensorStore::TensorStore(fs::path folder) : folder_(std::move(folder)) {
  // As in transformers, the single file wins over an index.
  if (is_listed(folder_ / kOnlyFile)) {
    listing_ = folder_ / kOnlyFile;
    const SafetensorsFile& file = open_shards_.try_emplace(kOnlyFile, listing_).first->second;
    for (const auto& [name, info] : file.tensors()) shard_of_tensor_.emplace(name, kOnlyFile);
  } else if (is_listed(folder_ / kIndex)) {
    listing_ = folder_ / kIndex;
    read_index();
  } else {
    refuse_folder_without_weights(folder_);
  }
}

void TensorStore::read_index() {
  const nlohmann::json index = read_json_object(listing_);
  const nlohmann::json* weight_map = find_member(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object()) {
    throw FileError(listing_, "has no weight_map object");
  }
  for (const auto& entry : weight_map->items()) {
    const nlohmann::json& shard = entry.value();
    if (!shard.is_string() || !stays_in_folder(shard.get<std::string>())) {
      throw FileError(listing_, fmt::format("maps '{}' to {}, which is not a file in its folder",
                                            entry.key(), quote(shard)));
    }
    shard_of_tensor_.emplace(entry.key(), shard.get<std::string>());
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
