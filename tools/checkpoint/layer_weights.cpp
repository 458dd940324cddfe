#include "checkpoint/layer_weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/block_names.hpp"
#include "checkpoint/file_error.hpp"
#include "checkpoint/model_config.hpp"
#include "checkpoint/quantization_config.hpp"
#include "checkpoint/settings.hpp"
#include "checkpoint/tensor_reader.hpp"
#include "checkpoint/words.hpp"
#include "core/arithmetic.hpp"
#include "core/scales.hpp"

namespace tilepipe::checkpoint {
namespace {

/// A weight's place among gate, up and down, its name, and its shape as [out, in].
struct Part {
  std::size_t index;
  std::string_view name;
  std::uint64_t outputs;
  std::uint64_t inputs;

  [[nodiscard]] Sizes shape(bool transposed) const {
    return transposed ? Sizes{inputs, outputs} : Sizes{outputs, inputs};
  }
};

std::vector<Part> parts_of(const Spelling& spelling, const BlockShape& block) {
  const auto hidden = static_cast<std::uint64_t>(block.hidden);
  const auto width = static_cast<std::uint64_t>(block.intermediate);
  std::vector<Part> parts{{1, spelling.up, spelling.is_merged ? 2 * width : width, hidden},
                          {2, spelling.down, hidden, width}};
  if (!spelling.gate.empty()) parts.insert(parts.begin(), {0, spelling.gate, width, hidden});
  return parts;
}

/// The experts as the files hold them: for each of gate, up and down, one stack or each matrix.
struct StoredExperts {
  std::array<std::vector<HostWeight>, 3> parts;
  bool transposed = false;
};

/// A checkpoint, opened at one layer.
struct StoredLayer {
  Settings& settings;
  TensorStore& store;
  TensorReader reader;
};

void want_dense(StoredLayer& layer, const Projections& names, BlockWeights& block) {
  const auto name = [&](std::string_view part, const char* ending) {
    return fmt::format("{}{}.{}", names.prefix, part, ending);
  };
  block.shape.gated = names.spelling.is_gated();
  block.shape.bias = declared_bias(layer.settings)
                         .value_or(layer.store.contains(name(names.spelling.down, "bias")));
  block.clamp = read_clamp(layer.settings, /*of_experts=*/false);
  const bool transposed = layer.settings.flag({"stores_inputs_first"}, false);
  for (const Part& part : parts_of(names.spelling, block.shape)) {
    Projection& target = *std::array{&block.gate, &block.up, &block.down}[part.index];
    target.transposed = transposed;
    layer.reader.want(name(part.name, "weight"), part.shape(transposed), target.weight);
    if (block.shape.bias) layer.reader.want(name(part.name, "bias"), {part.outputs}, target.bias);
  }
}

/// Families derive its width in many ways, so its own tensor tells.
BlockShape shared_shape(StoredLayer& layer, const Projections& names, const BlockShape& routed) {
  const Sizes down =
      layer.reader.shape_of(fmt::format("{}{}.weight", names.prefix, names.spelling.down));
  return {routed.hidden,
          down.empty() ? routed.intermediate : static_cast<std::int64_t>(down.back()),
          routed.activation};
}

/// With no module to bound the block, only its width betrays a norm between the projections.
void refuse_inner_tensors(TensorStore& store, const BlockNames& names, const BlockShape& block) {
  if (block.intermediate == block.hidden) return;
  for (const std::string& name : store.names_with_prefix(names.layer)) {
    const auto holds = [&](const std::string& module) { return name.starts_with(module); };
    if (std::ranges::any_of(names.modules, holds) || mentions(name, {"attn", "attention"}))
      continue;
    if (store.file_of(name).info(name).shape !=
        Sizes{static_cast<std::uint64_t>(block.intermediate)})
      continue;
    throw FileError(store.listing(),
                    fmt::format("holds '{}', which has the width of the block's inside, and which "
                                "run cannot compute",
                                name));
  }
}

void want_stacks(StoredLayer& layer, const Projections& names, ExpertWeights& block,
                 StoredExperts& stored) {
  const auto experts = static_cast<std::uint64_t>(block.shape.experts);
  const auto name_of = [&](const Part& part) {
    const std::string name = names.prefix + std::string(part.name);
    return layer.store.has_prefix(name + ".") ? name + ".weight" : name;
  };
  const auto shape_of = [&](const Part& part, bool transposed) {
    const Sizes matrix = part.shape(transposed);
    return Sizes{experts, matrix[0], matrix[1]};
  };
  const std::vector<Part> parts = parts_of(names.spelling, block.shape);
  // Both orders occur, even within a family. A merged stack and its down are never both square.
  stored.transposed = names.spelling.is_merged && std::ranges::all_of(parts, [&](const Part& part) {
                        return layer.reader.shape_of(name_of(part)) == shape_of(part, true);
                      });
  for (const Part& part : parts) {
    const std::string name = name_of(part);
    layer.reader.want(name, shape_of(part, stored.transposed),
                      stored.parts[part.index].emplace_back());
    if (!block.shape.bias) continue;
    layer.reader.want(stem_of(name) + "bias", {experts, part.outputs},
                      (part.index == 2 ? block.down : block.gate_up).bias);
  }
}

void want_experts(StoredLayer& layer, const ExpertNames& names, ExpertWeights& block,
                  StoredExperts& stored) {
  const auto& [prefix, spelling] = names.projections;
  const auto experts = static_cast<std::uint64_t>(block.shape.experts);
  const auto hidden = static_cast<std::uint64_t>(block.shape.hidden);
  block.shape.gated = spelling.is_gated();
  block.clamp = read_clamp(layer.settings, /*of_experts=*/true);
  block.interleaved = spelling.is_merged && layer.settings.flag({"interleaves_gate_and_up"}, false);
  block.router.rule = read_router(layer.settings, block.shape);
  TensorReader& reader = layer.reader;
  reader.want(names.router, {experts, hidden}, block.router.weight);
  reader.want(names.router_bias, {experts}, block.router.bias);
  const bool is_row = !names.choice_bias.empty() && reader.shape_of(names.choice_bias).size() == 2;
  reader.want(names.choice_bias, is_row ? Sizes{1, experts} : Sizes{experts},
              block.router.choice_bias);
  reader.want(names.shared_gate, {1, hidden}, block.router.shared_gate);

  if (block.shape.bias && (!names.are_stacked || !spelling.is_merged))
    layer.settings.refuse("describes experts with biases, which run reads only in merged stacks");
  if (names.are_stacked) return want_stacks(layer, names.projections, block, stored);
  for (const Part& part : parts_of(spelling, block.shape)) {
    std::vector<HostWeight>& weights = stored.parts[part.index];
    weights.resize(experts);
    for (std::uint64_t expert = 0; expert < experts; ++expert) {
      reader.want(fmt::format("{}{}.{}.weight", prefix, expert, part.name), part.shape(false),
                  weights[expert]);
    }
  }
}

void split_merged(BlockWeights& block, WeightConverter& converter) {
  if (!can_halve(block.up.weight)) converter.fall_back(block.up.weight);
  auto [gate, up] = halves(block.up.weight);
  block.gate.weight = std::move(gate);
  block.up.weight = std::move(up);
  if (!block.shape.bias) return;
  auto [gate_bias, up_bias] = halves(transposed(block.up.bias));
  block.gate.bias = transposed(gate_bias);
  block.up.bias = transposed(up_bias);
}

/// Scales must run along the inputs.
void turn(HostWeight& weight, WeightConverter& converter) {
  if (!can_transpose(weight)) converter.fall_back(weight);
  weight = transposed(weight);
}

/// Gate and up take one input, so they need one order. Their rows take on the order of down.
void join_orders(const std::vector<Projection*>& inner, HostWeight& down,
                 WeightConverter& converter) {
  const bool is_shared = inner.front()->weight.column_order == inner.back()->weight.column_order;
  for (Projection* each : inner) {
    if (!is_shared && !each->weight.column_order.empty()) converter.fall_back(each->weight);
    if (!down.column_order.empty() && (each->transposed || !can_reorder_rows(each->weight)))
      converter.fall_back(down);
  }
  const std::vector<std::int32_t> order = std::exchange(down.column_order, {});
  if (order.empty()) return;
  for (Projection* each : inner) {
    reorder_rows(each->weight, order);
    reorder_rows(each->bias, order);
  }
}

void convert_dense(BlockWeights& block, const Spelling& spelling, const ReadRequest& request,
                   WeightConverter& converter) {
  for (Projection* projection : {&block.gate, &block.up, &block.down}) {
    if (!projection->transposed) continue;
    if (request.dequantizes || !can_transpose(projection->weight))
      converter.fall_back(projection->weight);
    // Only whole 16-bit weights are multiplied in [in, out] order.
    if (!projection->weight.kind && !request.quantization && !spelling.is_merged) continue;
    turn(projection->weight, converter);
    projection->transposed = false;
  }
  if (spelling.is_merged) split_merged(block, converter);
  std::vector<Projection*> inner{&block.up};
  if (block.shape.gated) inner.insert(inner.begin(), &block.gate);
  for (Projection* projection : inner) converter.convert(projection->weight);
  converter.convert(block.down.weight);
  join_orders(inner, block.down.weight, converter);
  for (Projection* projection : inner) converter.keep(projection->weight);
  converter.keep(block.down.weight);
}

/// Up's blocks of scales must start on a block of the stack. Zeros in between change no result.
void pad_to_whole_blocks(std::vector<HostWeight>& gate_up, std::vector<HostWeight>& down) {
  const HostWeight& gate = gate_up.front();
  const std::int64_t side = gate.kind ? traits(gate.kind->recipe).block_rows : kWhole;
  if (side == kWhole || gate.rows % side == 0) return;
  const std::int64_t width = round_up(gate.rows, side);
  for (HostWeight& weight : gate_up) weight = padded(weight, width, weight.columns);
  for (HostWeight& weight : down) weight = padded(weight, weight.rows, width);
}

void stack_experts(StoredExperts& stored, WeightConverter& converter, ExpertWeights& block) {
  auto& [gates, ups, down] = stored.parts;
  const bool has_gates = !gates.empty();
  for (std::vector<HostWeight>& weights : stored.parts) {
    if (weights.size() == 1 && (has_gates || stored.transposed))
      weights = unstacked(weights.front());
    if (!stored.transposed) continue;
    for (HostWeight& weight : weights) turn(weight, converter);
  }
  std::vector<HostWeight> gate_up;
  for (std::size_t index = 0; index < ups.size(); ++index) {
    if (has_gates) gate_up.push_back(std::move(gates[index]));
    gate_up.push_back(std::move(ups[index]));
  }
  for (std::vector<HostWeight>* weights : {&gate_up, &down}) {
    for (HostWeight& weight : *weights) converter.convert(weight);
    const bool is_uniform = can_stack(*weights);
    for (HostWeight& weight : *weights) {
      if (!is_uniform) converter.fall_back(weight);
      converter.keep(weight);
    }
  }
  if (has_gates) pad_to_whole_blocks(gate_up, down);
  const auto joined = [](std::vector<HostWeight>& weights, int group) {
    return weights.size() == 1 ? std::move(weights.front()) : stacked(weights, group);
  };
  block.gate_up.weight = joined(gate_up, has_gates ? 2 : 1);
  block.down.weight = joined(down, 1);
}

/// Drops a shared expert that the config denies, so that its tensors are refused.
void match_shared_expert(Settings& settings, BlockNames& names) {
  const std::optional<bool> declared = declared_shared_expert(settings);
  if (declared == false) names.dense.reset();
  if (names.dense) return;
  if (declared == true) {
    settings.refuse(
        fmt::format("describes a shared expert, but '{}*' has none", names.modules.front()));
  }
  names.experts.value().shared_gate.clear();
}

}  // namespace

LayerWeights read_layer_weights(const std::filesystem::path& folder, std::int64_t layer,
                                const ReadRequest& request) {
  Settings settings(folder, layer);
  require_layer(settings);
  const WordFormat words = read_quantization_config(folder);
  TensorStore store(folder);
  const std::optional<BlockShape> routed = expert_block(settings);
  BlockNames names = find_block(store, layer,
                                {.has_experts = routed.has_value(),
                                 .gated = (routed ? *routed : dense_block(settings)).gated,
                                 .gate_bias_chooses = settings.flag({"gate_bias_chooses"}, false)});

  StoredLayer opened{settings, store, {store, words}};
  LayerWeights weights;
  StoredExperts stored;
  if (names.experts) {
    match_shared_expert(settings, names);
    want_experts(opened, *names.experts, weights.experts.emplace(routed.value()), stored);
  }
  if (names.dense) {
    weights.dense = {names.experts ? shared_shape(opened, *names.dense, routed.value())
                                   : dense_block(settings)};
    want_dense(opened, *names.dense, *weights.dense);
  }
  if (names.is_loose) refuse_inner_tensors(store, names, weights.shape());
  refuse_unknown_effects(settings, names.experts.has_value());

  WeightConverter converter(folder, request, opened.reader.read(names.modules, request.dtype));
  if (weights.experts) stack_experts(stored, converter, *weights.experts);
  if (weights.dense)
    convert_dense(*weights.dense, names.dense.value().spelling, request, converter);
  weights.formats = converter.formats();
  return weights;
}

}  // namespace tilepipe::checkpoint
