// Finds and reads the tensors that a config calls for. Every function throws FileError.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/host_weight.hpp"
#include "checkpoint/model_config.hpp"
#include "checkpoint/tensor_store.hpp"

namespace tilepipe::checkpoint {

struct Wanted {
  std::string name;
  std::vector<std::uint64_t> shape;
  HostWeight* target = nullptr;
};

void require_layer(const std::filesystem::path& folder, const ModelConfig& config,
                   std::int64_t layer);

/// What the names of the layer's block start with, where the block is one of `modules`.
std::string find_prefix(const TensorStore& store, const Layout& layout, std::int64_t layer,
                        std::initializer_list<std::string_view> modules);

/// Only they and their scales may have the prefix. FP8 weights stay as they are. The others are
/// rounded to the result: `dtype`, or without one, FP16 if all tensors are, and otherwise BF16.
DType read_wanted(TensorStore& store, const std::string& prefix, std::span<const Wanted> wanted,
                  std::optional<DType> dtype);

}  // namespace tilepipe::checkpoint
