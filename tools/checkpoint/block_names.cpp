#include "checkpoint/block_names.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <set>
#include <utility>

#include "checkpoint/file_error.hpp"
#include "checkpoint/words.hpp"

namespace tilepipe::checkpoint {
namespace {

constexpr std::size_t kQuotedNames = 5;

// The gated ones come first, as some add only a name to another.
constexpr auto kSpellings = std::to_array<Spelling>({
    {"gate_proj", "up_proj", "down_proj"},
    {"linear_gate", "up_proj", "down_proj"},
    {"w1", "w3", "w2"},
    {"", "gate_up_proj", "down_proj", true},
    {"", "input_linear", "output_linear", true},
    {"", "Wi", "Wo", true},
    {"", "up_proj", "down_proj"},
    {"", "fc1", "fc2"},
    {"", "c_fc", "c_proj"},
    {"", "fc_in", "fc_out"},
    {"", "dense_h_to_4h", "dense_4h_to_h"},
    {"", "intermediate.dense", "output.dense"},
    {"", "intermediate", "output"},
    {"", "0", "2"},
});

/// The spelling whose projections are all there. Else one with some, so that the reader names the
/// tensor that is missing.
std::optional<Projections> find_projections(const TensorStore& store, const std::string& prefix,
                                            bool gated) {
  const auto has = [&](std::string_view part) {
    const std::string name = prefix + std::string(part);
    return store.contains(name) || store.has_prefix(name + ".") || store.has_prefix(name + "_");
  };
  std::optional<Projections> partial;
  for (const Spelling& spelling : kSpellings) {
    if (gated && !spelling.is_gated()) continue;
    if (has(spelling.up) && has(spelling.down) && (spelling.gate.empty() || has(spelling.gate)))
      return Projections{prefix, spelling};
    if (!partial && has(spelling.up)) partial = {prefix, spelling};
  }
  return partial;
}

/// Empty if there is none.
std::string first_present(const TensorStore& store, const std::string& prefix,
                          std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (store.contains(prefix + name)) return prefix + name;
  }
  return {};
}

std::optional<ExpertNames> find_experts(const TensorStore& store, const std::string& module,
                                        const NameHints& hints) {
  const std::string router = first_present(store, module,
                                           {"gate.weight", "gate.wg.weight", "router.weight",
                                            "router.gate.weight", "router.layer.weight"});
  if (router.empty()) return std::nullopt;
  for (const std::string_view place : {"experts.0.", "experts.", ""}) {
    const auto found = find_projections(store, module + std::string(place), hints.gated);
    if (!found) continue;
    const bool are_stacked = place != "experts.0.";
    return ExpertNames{
        {are_stacked ? found->prefix : module + "experts.", found->spelling},
        are_stacked,
        router,
        first_present(store, module, {"router.bias"}),
        hints.gate_bias_chooses && store.contains(module + "gate.bias")
            ? module + "gate.bias"
            : first_present(store, module,
                            {"gate.e_score_correction_bias", "e_score_correction_bias",
                             "experts.e_score_correction_bias", "expert_bias", "router_bias",
                             "moe_statics.e_score_correction_bias"}),
        first_present(store, module, {"shared_expert_gate.weight"})};
  }
  return std::nullopt;
}

/// It lies in the experts' module, or beside it.
void find_shared_expert(const TensorStore& store, bool gated, BlockNames& block) {
  for (const std::string& parent : std::array{block.modules.front(), block.layer}) {
    for (const char* name : {"shared_experts.", "shared_expert.", "shared_mlp.", "share_expert."}) {
      block.dense = find_projections(store, parent + name, gated);
      if (!block.dense) continue;
      block.modules.push_back(parent + name);
      return;
    }
  }
}

std::optional<BlockNames> find_in_layer(const TensorStore& store, const std::string& layer,
                                        const NameHints& hints) {
  for (const char* name : {"mlp.", "block_sparse_moe.", "feed_forward.", "ffn.", "moe.", "mixer.",
                           "mlp_block.", "shared_mlp."}) {
    BlockNames block{layer, {layer + name}};
    if (hints.has_experts) block.experts = find_experts(store, layer + name, hints);
    if (block.experts) {
      find_shared_expert(store, hints.gated, block);
    } else {
      block.dense = find_projections(store, layer + name, hints.gated);
    }
    if (block.experts || block.dense) return block;
  }
  const std::optional<Projections> loose = find_projections(store, layer, hints.gated);
  if (!loose) return std::nullopt;
  BlockNames block{.layer = layer, .is_loose = true, .dense = loose};
  for (const std::string_view part :
       {loose->spelling.gate, loose->spelling.up, loose->spelling.down})
    block.modules.push_back(fmt::format("{}{}.", layer, part));
  return block;
}

/// The prefix of the layer of this number in each list of layers that may be the language model's.
std::set<std::string> layer_prefixes(const TensorStore& store, std::int64_t layer) {
  const std::string number = fmt::format(".{}.", layer);
  std::set<std::string> prefixes;
  for (const std::string& name : store.names_with_prefix("")) {
    const std::size_t end = name.find(number);
    if (end == std::string::npos) continue;
    const std::string list = name.substr(0, end);
    const std::string last = list.substr(list.rfind('.') + 1);
    if ((last == "h" || mentions(last, {"layer", "block"})) &&
        last.find('_') == std::string::npos &&
        !mentions(list,
                  {"vision", "visual", "image", "video", "audio", "speech", "talker", "code2wav",
                   "token2wav", "depth", "mtp", "projector", "qformer", "perceiver"})) {
      prefixes.insert(list + number);
    }
  }
  // A decoder stands for its own encoder too.
  for (const std::string& prefix : std::set(prefixes)) {
    const std::size_t start = prefix.find("decoder.");
    if (start == std::string::npos) continue;
    const std::string encoder = prefix.substr(0, start) + "encoder.";
    std::erase_if(prefixes, [&](const std::string& other) { return other.starts_with(encoder); });
  }
  return prefixes;
}

/// One block of several, such as Gemma 4's dense one beside its experts, is not the layer's MLP.
void refuse_other_blocks(const TensorStore& store, const BlockNames& block) {
  for (const std::string& name : store.names_with_prefix(block.layer)) {
    const std::size_t end = name.find('.', block.layer.size());
    if (end == std::string::npos || std::ranges::count(block.modules, name.substr(0, end + 1)) > 0)
      continue;
    const std::string module = name.substr(block.layer.size(), end - block.layer.size());
    if (mentions(module, {"mlp", "moe", "expert", "router", "ffn", "feed_forward"}) &&
        !mentions(module, {"norm", "ln_", "_ln", "hyper_connection"})) {
      throw FileError(store.listing(),
                      fmt::format("holds '{}' beside the block '{}*', and run cannot join the two",
                                  name, block.modules.front()));
    }
  }
}

}  // namespace

BlockNames find_block(const TensorStore& store, std::int64_t layer, const NameHints& hints) {
  const std::set<std::string> prefixes = layer_prefixes(store, layer);
  std::vector<BlockNames> blocks;
  std::vector<std::string> others;
  for (const std::string& prefix : prefixes) {
    if (auto block = find_in_layer(store, prefix, hints)) blocks.push_back(std::move(*block));
    for (const std::string& name : store.names_with_prefix(prefix)) {
      if (others.size() < kQuotedNames && !mentions(name, {"attn", "attention", "norm"}))
        others.push_back(name.substr(prefix.size()));
    }
  }
  if (blocks.empty()) {
    throw FileError(
        store.listing(),
        fmt::format("has no MLP tensors for layer {} under names that run knows{}{}", layer,
                    others.empty() ? "" : "; among the layer's are ", fmt::join(others, ", ")));
  }
  if (blocks.size() > 1) {
    throw FileError(store.listing(), fmt::format("has more than one layer {}: '{}*' and '{}*'",
                                                 layer, blocks[0].layer, blocks[1].layer));
  }
  refuse_other_blocks(store, blocks.front());
  return blocks.front();
}

}  // namespace tilepipe::checkpoint
