#include "checkpoint/wanted_tensors.hpp"

#include <fmt/format.h>

#include <map>
#include <set>

#include "checkpoint/file_error.hpp"
#include "checkpoint/fp8_weight.hpp"

namespace tilepipe::checkpoint {
namespace {

/// A scale, an adapter or an undeclared bias changes what the block computes, so none is ignored.
void refuse_other_tensors(const TensorStore& store, const std::string& prefix,
                          const std::set<std::string>& known) {
  for (const std::string& name : store.names_with_prefix(prefix)) {
    if (known.contains(name)) continue;
    throw FileError(store.listing(),
                    fmt::format("holds '{}', which the block in config.json does not have{}", name,
                                name.ends_with(".bias")
                                    ? ""
                                    : "; an FP8 weight may have one scale, and other quantised "
                                      "weights, shared experts and adapters are not supported"));
  }
}

void check_shape(const SafetensorsFile& file, const Wanted& tensor) {
  const std::vector<std::uint64_t>& shape = file.info(tensor.name).shape;
  if (shape == tensor.shape) return;
  throw FileError(file.path(),
                  fmt::format("tensor '{}' has the shape [{}], but config.json implies [{}]",
                              tensor.name, fmt::join(shape, ", "), fmt::join(tensor.shape, ", ")));
}

HostWeight read_unquantized(TensorStore& store, const Wanted& tensor, DType dtype) {
  std::vector<std::int64_t> sizes(3 - tensor.shape.size(), 1);
  sizes.insert(sizes.end(), tensor.shape.begin(), tensor.shape.end());
  return {.name = tensor.name,
          .count = sizes[0],
          .rows = sizes[1],
          .columns = sizes[2],
          .values = store.file_of(tensor.name).read(tensor.name, dtype)};
}

}  // namespace

void require_layer(const std::filesystem::path& folder, const ModelConfig& config,
                   std::int64_t layer) {
  if (layer >= 0 && layer < config.layers) return;
  throw FileError(folder,
                  fmt::format("has no layer {}; its layers are 0 to {}", layer, config.layers - 1));
}

std::string find_prefix(const TensorStore& store, const Layout& layout, std::int64_t layer,
                        std::initializer_list<std::string_view> modules) {
  const auto prefix_of = [&](std::string_view start, std::string_view module) {
    return fmt::format("{}{}.{}.", start, layer, module);
  };
  for (const std::string_view start : layout.layer_prefixes) {
    for (const std::string_view module : modules) {
      std::string prefix = prefix_of(start, module);
      if (!store.names_with_prefix(prefix).empty()) return prefix;
    }
  }
  throw FileError(store.listing(),
                  fmt::format("has no MLP tensors for layer {}, such as '{}*'", layer,
                              prefix_of(layout.layer_prefixes.front(), *modules.begin())));
}

DType read_wanted(TensorStore& store, const std::string& prefix, std::span<const Wanted> wanted,
                  std::optional<DType> dtype) {
  // Every header is checked before any data is read, so that a flaw is reported at once.
  std::set<std::string> known;
  std::map<std::string, Fp8Weight> fp8_weights;
  for (const Wanted& tensor : wanted) {
    known.insert(tensor.name);
    if (!store.contains(tensor.name)) continue;  // What lies there instead tells more.
    if (const auto weight = Fp8Weight::find(store, tensor.name)) {
      for (const std::string& name : weight->companions()) known.insert(name);
      fp8_weights.emplace(tensor.name, *weight);
    } else {
      store.file_of(tensor.name).require_float(tensor.name);
    }
  }
  refuse_other_tensors(store, prefix, known);
  bool all_half = true;
  for (const Wanted& tensor : wanted) {
    const SafetensorsFile& file = store.file_of(tensor.name);
    check_shape(file, tensor);
    all_half &= file.info(tensor.name).dtype == "F16";
  }

  const DType chosen = dtype.value_or(all_half ? DType::kFloat16 : DType::kBFloat16);
  for (const Wanted& tensor : wanted) {
    const auto weight = fp8_weights.find(tensor.name);
    *tensor.target = weight != fp8_weights.end() ? weight->second.read(store, chosen)
                                                 : read_unquantized(store, tensor, chosen);
  }
  return chosen;
}

}  // namespace tilepipe::checkpoint
