#include "checkpoint/block_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "checkpoint/file_error.hpp"
#include "checkpoint/model_config.hpp"
#include "checkpoint/tensor_store.hpp"

namespace tilepipe::checkpoint {
namespace {

/// A tensor that the config calls for, and where its values go.
struct Wanted {
  std::string name;
  std::vector<std::uint64_t> shape;
  std::vector<std::uint16_t>* values = nullptr;
};

std::string find_prefix(const TensorStore& store, const Layout& layout, std::int64_t layer) {
  const auto prefix_of = [&](std::string_view start) {
    return fmt::format("{}{}.mlp.", start, layer);
  };
  for (const std::string_view start : layout.layer_prefixes) {
    if (!store.names_with_prefix(prefix_of(start)).empty()) return prefix_of(start);
  }
  throw FileError(store.listing(), fmt::format("has no MLP tensors for layer {}, such as '{}*'",
                                               layer, prefix_of(layout.layer_prefixes.front())));
}

std::vector<Wanted> wanted_tensors(const std::string& prefix, Storage storage,
                                   BlockWeights& block) {
  const auto hidden = static_cast<std::uint64_t>(block.shape.hidden);
  const auto intermediate = static_cast<std::uint64_t>(block.shape.intermediate);
  std::vector<Wanted> tensors;
  const auto add = [&](const char* module, std::uint64_t inputs, std::uint64_t outputs,
                       Projection& projection) {
    tensors.push_back(
        {prefix + module + ".weight",
         block.transposed ? std::vector{inputs, outputs} : std::vector{outputs, inputs},
         &projection.weight});
    if (block.shape.bias) {
      tensors.push_back({prefix + module + ".bias", {outputs}, &projection.bias});
    }
  };
  switch (storage) {
    case Storage::kSeparate:
      add("gate_proj", hidden, intermediate, block.gate);
      add("up_proj", hidden, intermediate, block.up);
      add("down_proj", intermediate, hidden, block.down);
      break;
    case Storage::kMerged:
      add("gate_up_proj", hidden, 2 * intermediate, block.gate);
      add("down_proj", intermediate, hidden, block.down);
      break;
    case Storage::kConv1d:
      add("c_fc", hidden, intermediate, block.up);
      add("c_proj", intermediate, hidden, block.down);
      break;
  }
  return tensors;
}

/// A scale, an adapter or an undeclared bias changes what the block computes, so none is ignored.
void refuse_other_tensors(const TensorStore& store, const std::string& prefix,
                          const std::vector<Wanted>& wanted) {
  for (const std::string& name : store.names_with_prefix(prefix)) {
    if (std::ranges::find(wanted, name, &Wanted::name) != wanted.end()) continue;
    throw FileError(
        store.listing(),
        fmt::format("holds '{}', which the block in config.json does not have{}", name,
                    name.ends_with(".bias")
                        ? ""
                        : "; quantised weights, experts and adapters are not supported"));
  }
}

void check_shape(const SafetensorsFile& file, const Wanted& tensor) {
  const std::vector<std::uint64_t>& shape = file.info(tensor.name).shape;
  if (shape == tensor.shape) return;
  throw FileError(file.path(),
                  fmt::format("tensor '{}' has the shape [{}], but config.json implies [{}]",
                              tensor.name, fmt::join(shape, ", "), fmt::join(tensor.shape, ", ")));
}

void split_merged_weight(BlockWeights& block) {
  std::vector<std::uint16_t>& merged = block.gate.weight;
  block.up.weight.assign(merged.begin() + std::ssize(merged) / 2, merged.end());
  merged.resize(merged.size() / 2);
  merged.shrink_to_fit();
}

}  // namespace

BlockWeights read_block_weights(const std::filesystem::path& folder, std::int64_t layer,
                                std::optional<DType> dtype) {
  const ModelConfig config = read_model_config(folder);
  if (layer < 0 || layer >= config.layers) {
    throw FileError(
        folder, fmt::format("has no layer {}; its layers are 0 to {}", layer, config.layers - 1));
  }
  TensorStore store(folder);
  const Storage storage = config.layout.storage;
  BlockWeights block{.shape = config.block, .transposed = storage == Storage::kConv1d};
  const std::string prefix = find_prefix(store, config.layout, layer);
  const std::vector<Wanted> wanted = wanted_tensors(prefix, storage, block);

  // Every header is checked before any data is read, so that a flaw is reported at once.
  refuse_other_tensors(store, prefix, wanted);
  bool all_half = true;
  for (const Wanted& tensor : wanted) {
    const SafetensorsFile& file = store.file_of(tensor.name);
    check_shape(file, tensor);
    all_half &= file.info(tensor.name).dtype == "F16";
  }

  block.dtype = dtype.value_or(all_half ? DType::kFloat16 : DType::kBFloat16);
  for (const Wanted& tensor : wanted) {
    *tensor.values = store.file_of(tensor.name).read(tensor.name, block.dtype);
  }
  if (storage == Storage::kMerged) split_merged_weight(block);
  return block;
}

}  // namespace tilepipe::checkpoint
