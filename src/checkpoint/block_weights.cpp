#include "checkpoint/block_weights.hpp"

#include <string>
#include <utility>

#include "checkpoint/wanted_tensors.hpp"

namespace tilepipe::checkpoint {
namespace {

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

}  // namespace

BlockWeights read_block_weights(const std::filesystem::path& folder, std::int64_t layer,
                                const ReadRequest& request) {
  const ModelConfig config = read_model_config(folder);
  require_layer(folder, config, layer);
  TensorStore store(folder);
  const Storage storage = config.layout.storage;
  BlockWeights block{.shape = config.block};
  const std::string prefix = find_prefix(store, config.layout, layer, {"mlp"});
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

}  // namespace tilepipe::checkpoint
