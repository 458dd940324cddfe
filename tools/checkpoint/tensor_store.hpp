#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace tilepipe::checkpoint {

/// Throws FileError if the folder holds a PEFT adapter, which transformers would apply.
void refuse_adapter(const std::filesystem::path& folder);

/// The files that make up a checkpoint, and those that would change it if they were created.
std::vector<std::filesystem::path> files_of(const std::filesystem::path& folder);

/// The tensors of a Hugging Face folder, from the file or index that `from_pretrained` would take.
/// Only the shards whose tensors are asked for need be there. Every method throws FileError.
class TensorStore {
 public:
  explicit TensorStore(std::filesystem::path folder);

  /// The index, or the only file.
  [[nodiscard]] const std::filesystem::path& listing() const { return listing_; }
  [[nodiscard]] bool contains(std::string_view name) const {
    return shard_of_tensor_.contains(name);
  }
  [[nodiscard]] std::vector<std::string> names_with_prefix(std::string_view prefix) const;
  [[nodiscard]] bool has_prefix(std::string_view prefix) const {
    const auto next = shard_of_tensor_.lower_bound(prefix);
    return next != shard_of_tensor_.end() && next->first.starts_with(prefix);
  }
  SafetensorsFile& file_of(std::string_view name);
  /// Refuses a tensor with such a prefix that lies in another shard than the index says.
  /// transformers loads whatever the shards hold, and of two copies the later.
  void require_true_index(std::span<const std::string> prefixes) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path listing_;
  std::map<std::string, std::string, std::less<>> shard_of_tensor_;
  std::map<std::string, SafetensorsFile> open_shards_;
};

}  // namespace tilepipe::checkpoint
