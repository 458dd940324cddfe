#include "checkpoint/layer_weights.hpp"

#include <fmt/format.h>

#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/file_error.hpp"
#include "checkpoint/fp8_weight.hpp"
#include "checkpoint/model_config.hpp"
#include "checkpoint/tensor_store.hpp"
#include "core/arithmetic.hpp"
#include "core/scales.hpp"

namespace tilepipe::checkpoint {
namespace {

struct Wanted {
  std::string name;
  std::vector<std::uint64_t> shape;
  HostWeight* target = nullptr;
};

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

/// A checkpoint, opened at the block of one layer.
struct StoredLayer {
  ModelConfig config;
  TensorStore store;
  std::string prefix;  ///< Of the names of the block's tensors.
};

/// The block is one of `modules`.
StoredLayer open_layer(const std::filesystem::path& folder, std::int64_t layer,
                       std::initializer_list<std::string_view> modules) {
  const ModelConfig config = read_model_config(folder);
  if (layer < 0 || layer >= config.layers) {
    throw FileError(
        folder, fmt::format("has no layer {}; its layers are 0 to {}", layer, config.layers - 1));
  }
  TensorStore store(folder);
  const auto prefix_of = [&](std::string_view start, std::string_view module) {
    return fmt::format("{}{}.{}.", start, layer, module);
  };
  for (const std::string_view start : config.layout.layer_prefixes) {
    for (const std::string_view module : modules) {
      std::string prefix = prefix_of(start, module);
      if (!store.names_with_prefix(prefix).empty()) return {config, std::move(store), prefix};
    }
  }
  throw FileError(store.listing(),
                  fmt::format("has no MLP tensors for layer {}, such as '{}*'", layer,
                              prefix_of(config.layout.layer_prefixes.front(), *modules.begin())));
}

/// Only they and their scales may have the prefix. FP8 weights stay as they are. The others are
/// rounded to the result: `dtype`, or without one, FP16 if all tensors are, and otherwise BF16.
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
  store.require_true_index(prefix);

  const DType chosen = dtype.value_or(all_half ? DType::kFloat16 : DType::kBFloat16);
  for (const Wanted& tensor : wanted) {
    const auto weight = fp8_weights.find(tensor.name);
    *tensor.target = weight != fp8_weights.end() ? weight->second.read(store, chosen)
                                                 : read_unquantized(store, tensor, chosen);
  }
  return chosen;
}

std::vector<Wanted> wanted_tensors(const std::string& prefix, Storage storage,
                                   BlockWeights& block) {
  const auto hidden = static_cast<std::uint64_t>(block.shape.hidden);
  const auto intermediate = static_cast<std::uint64_t>(block.shape.intermediate);
  std::vector<Wanted> tensors;
  const auto add = [&](const char* module, std::uint64_t inputs, std::uint64_t outputs,
                       Projection& projection) {
    projection.transposed = storage == Storage::kConv1d;
    tensors.push_back(
        {prefix + module + ".weight",
         projection.transposed ? std::vector{inputs, outputs} : std::vector{outputs, inputs},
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

void split_merged_weight(BlockWeights& block, WeightConverter& converter) {
  if (!can_halve(block.gate.weight)) converter.fall_back(block.gate.weight);
  auto [gate, up] = halves(block.gate.weight);
  block.gate.weight = std::move(gate);
  block.up.weight = std::move(up);
}

/// Only 16-bit weights are read in [in, out] order, and scales run along the inputs.
void turn_for_fp8(Projection& projection, const ReadRequest& request, WeightConverter& converter) {
  HostWeight& weight = projection.weight;
  if (request.dequantizes || !can_transpose(weight)) converter.fall_back(weight);
  if (!weight.kind && !request.quantization) return;
  weight = transposed(weight);
  projection.transposed = false;
}

/// The two stacks as the files hold them: whole, or as each expert's gate, up and down.
struct StoredExperts {
  std::vector<HostWeight> gate_up;
  std::vector<HostWeight> down;
};

/// The files hold the experts stacked, or one by one under either of two sets of names.
std::vector<Wanted> wanted_of_experts(const TensorStore& store, const std::string& prefix,
                                      ExpertWeights& block, StoredExperts& stored) {
  const auto experts = static_cast<std::uint64_t>(block.shape.experts);
  const auto hidden = static_cast<std::uint64_t>(block.shape.hidden);
  const auto width = static_cast<std::uint64_t>(block.shape.intermediate);
  const auto has = [&](const char* name) {
    return !store.names_with_prefix(prefix + name).empty();
  };
  std::vector<Wanted> wanted{{prefix + "gate.weight", {experts, hidden}, &block.router}};
  if (has("experts.gate_up_proj")) {
    stored.gate_up.resize(1);
    stored.down.resize(1);
    wanted.push_back(
        {prefix + "experts.gate_up_proj", {experts, 2 * width, hidden}, stored.gate_up.data()});
    wanted.push_back({prefix + "experts.down_proj", {experts, hidden, width}, stored.down.data()});
    return wanted;
  }
  stored.gate_up.resize(2 * experts);
  stored.down.resize(experts);
  const bool numbered = has("experts.0.w1.");
  for (std::uint64_t expert = 0; expert < experts; ++expert) {
    const auto weight = [&](const char* number, const char* word) {
      return fmt::format("{}experts.{}.{}.weight", prefix, expert, numbered ? number : word);
    };
    wanted.push_back({weight("w1", "gate_proj"), {width, hidden}, &stored.gate_up[2 * expert]});
    wanted.push_back({weight("w3", "up_proj"), {width, hidden}, &stored.gate_up[2 * expert + 1]});
    wanted.push_back({weight("w2", "down_proj"), {hidden, width}, &stored.down[expert]});
  }
  return wanted;
}

/// Up's blocks of scales must start on a block of the stack. Zeros in between change no result.
void pad_to_whole_blocks(StoredExperts& stored) {
  const HostWeight& gate = stored.gate_up.front();
  const std::int64_t side = gate.kind ? traits(gate.kind->recipe).block_rows : kWhole;
  if (side == kWhole || gate.rows % side == 0) return;
  const std::int64_t width = round_up(gate.rows, side);
  for (HostWeight& weight : stored.gate_up) weight = padded(weight, width, weight.columns);
  for (HostWeight& weight : stored.down) weight = padded(weight, weight.rows, width);
}

void stack_experts(StoredExperts& stored, WeightConverter& converter, ExpertWeights& block) {
  for (std::vector<HostWeight>* weights : {&stored.gate_up, &stored.down}) {
    for (HostWeight& weight : *weights) converter.convert(weight);
    const bool is_uniform = can_stack(*weights);
    for (HostWeight& weight : *weights) {
      if (!is_uniform) converter.fall_back(weight);
      converter.keep(weight);
    }
  }
  if (stored.gate_up.size() == 1) {
    block.gate_up = std::move(stored.gate_up.front());
    block.down = std::move(stored.down.front());
    return;
  }
  pad_to_whole_blocks(stored);
  block.gate_up = stacked(stored.gate_up, 2);
  block.down = stacked(stored.down, 1);
}

}  // namespace

BlockWeights read_block_weights(const std::filesystem::path& folder, std::int64_t layer,
                                const ReadRequest& request) {
  auto [config, store, prefix] = open_layer(folder, layer, {"mlp"});
  const Storage storage = config.layout.storage;
  BlockWeights block{.shape = config.block};
  WeightConverter converter(
      folder, request,
      read_wanted(store, prefix, wanted_tensors(prefix, storage, block), request.dtype));
  if (storage == Storage::kMerged) split_merged_weight(block, converter);
  for (Projection* projection : {&block.gate, &block.up, &block.down}) {
    if (projection == &block.gate && !block.shape.gated) continue;
    if (projection->transposed) turn_for_fp8(*projection, request, converter);
    converter.convert(projection->weight);
    converter.keep(projection->weight);
  }
  block.formats = converter.formats();
  return block;
}

ExpertWeights read_expert_weights(const std::filesystem::path& folder, std::int64_t layer,
                                  const ReadRequest& request) {
  auto [config, store, prefix] = open_layer(folder, layer, {"mlp", "block_sparse_moe"});
  if (!store.names_with_prefix(prefix + "down_proj.").empty()) {
    throw FileError(folder, fmt::format("has a dense block in layer {}, but only this model's "
                                        "layers with experts can be read",
                                        layer));
  }
  ExpertWeights block{.shape = config.block, .normalises = config.normalises_routing};
  StoredExperts stored;
  const DType dtype =
      read_wanted(store, prefix, wanted_of_experts(store, prefix, block, stored), request.dtype);
  dequantize(block.router, dtype);
  WeightConverter converter(folder, request, dtype);
  stack_experts(stored, converter, block);
  block.formats = converter.formats();
  return block;
}

}  // namespace tilepipe::checkpoint
