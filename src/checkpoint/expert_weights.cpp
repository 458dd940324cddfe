#include "checkpoint/expert_weights.hpp"

#include <fmt/format.h>

#include <utility>

#include "checkpoint/file_error.hpp"
#include "checkpoint/wanted_tensors.hpp"
#include "core/arithmetic.hpp"
#include "core/scales.hpp"

namespace tilepipe::checkpoint {
namespace {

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
  const std::int64_t width = round_up(gate.rows, fp8::kBlockSide);
  if (!gate.kind || gate.kind->recipe != Recipe::kFp8Block || width == gate.rows) return;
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

ExpertWeights read_expert_weights(const std::filesystem::path& folder, std::int64_t layer,
                                  const ReadRequest& request) {
  const ModelConfig config = read_model_config(folder);
  require_layer(folder, config, layer);
  TensorStore store(folder);
  const std::string prefix = find_prefix(store, config.layout, layer, {"mlp", "block_sparse_moe"});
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
