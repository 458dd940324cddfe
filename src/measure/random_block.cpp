#include "measure/random_block.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/refuse.hpp"
#include "core/slice.hpp"

namespace tilepipe {
namespace {

/// Over four times the L2 of an H100 or H200.
constexpr double kColdBytes = 256 << 20;
/// Tiny blocks would need thousands of sets, and their time is launch latency anyway.
constexpr double kMaxWeightSets = 64;

/// How many copies of the weights must take turns for none to be still in L2 at its next turn.
int cold_weight_sets(const ChainShape& shape) {
  double bytes = 0;
  for (const LayerShape& layer : shape.layers()) bytes += static_cast<double>(layer.weight_bytes());
  return static_cast<int>(std::clamp(std::ceil(kColdBytes / bytes), 2.0, kMaxWeightSets));
}

Layer random_layer(Operands& operands, const BlockSpec& spec, const LayerShape& shape) {
  const auto weight = [&](std::int64_t rows, std::optional<WeightScales>& scales) {
    const StoredWeights made = operands.random_weights(shape, 1, rows, spec.quantization);
    if (made.scales) scales = WeightScales{*made.scales};
    return made.first();
  };
  const auto bias = [&] {
    return ConstVector{operands.random(1, shape.outputs, kBiasScale).data, shape.outputs};
  };

  Layer layer{.activation = shape.activation};
  if (shape.gated && !spec.quantization) {
    // One allocation either way: two could be neighbours by chance.
    const std::int64_t second_half = padded_columns(shape.outputs) + (spec.merged_gate ? 0 : 64);
    const ConstMatrix both = weight(second_half + shape.outputs, layer.scales);
    layer.gate = rows_of(both, 0, shape.outputs);
    layer.weight = rows_of(both, second_half, shape.outputs);
  } else {
    if (shape.gated) layer.gate = weight(shape.outputs, layer.gate_scales);
    layer.weight = weight(shape.outputs, layer.scales);
  }
  if (spec.biased) layer.bias = bias();
  if (spec.biased && shape.gated) layer.gate_bias = bias();
  return layer;
}

/// Before any size in bytes could overflow.
void refuse_vast_experts(const BlockSpec& spec) {
  const LayerShape& first = spec.shape.layers()[0];
  const double weights = static_cast<double>(first.inputs * first.weight_rows()) * spec.experts;
  if (const std::int64_t slots = spec.shape.tokens * spec.top_k;
      weights > 0x1p56 || slots > kMaxSlots) {
    refuse("moe", "{} experts of {} x {} with {} ids are too large", spec.experts,
           first.weight_rows(), first.inputs, slots);
  }
}

HostRouting skewed_routing(const BlockSpec& spec) {
  std::mt19937 engine;
  const auto uniform = [&] { return (static_cast<double>(engine()) + 1) * 0x1p-32; };
  HostRouting routing{spec.shape.tokens, spec.top_k};
  std::vector<std::pair<double, int>> arrivals(spec.experts);
  for (std::int64_t token = 0; token < routing.tokens; ++token) {
    // Each expert arrives at the rate of its popularity, and the first ones are taken.
    for (int expert = 0; expert < spec.experts; ++expert) {
      arrivals[expert] = {-std::log(uniform()) * (expert + 1), expert};
    }
    std::ranges::partial_sort(arrivals, arrivals.begin() + std::min(spec.top_k, spec.experts));
    for (int choice = 0; choice < spec.top_k; ++choice) {
      routing.ids.push_back(arrivals[choice % spec.experts].second);
      routing.weights.push_back(static_cast<float>((0.5 + uniform()) / spec.top_k));
    }
  }
  return routing;
}

}  // namespace

BlockSpec quantized(BlockSpec spec, const std::optional<Quantization>& kind) {
  spec.quantization = kind;
  spec.shape = with_main_loop(spec.shape, main_loop_of(kind));
  return spec;
}

ChainShape span_shape(const BlockSpec& spec) {
  const auto [attended, projected] = spec.span.value_or(SpanWidths{});
  const std::int64_t hidden = spec.shape.layers().front().inputs;
  ChainShape shape{spec.shape.tokens};
  const auto add = [&](const LayerShape& layer) {
    shape.layer_storage[shape.layer_count++] = layer;
  };
  if (attended > 0) add({attended, hidden});
  std::ranges::for_each(spec.shape.layers(), add);
  if (projected > 0) add({hidden, projected});
  return with_main_loop(shape, spec.shape.main_loop());
}

LayerData random_layers(Device device, const BlockSpec& spec) {
  const auto [attended, projected] = spec.span.value_or(SpanWidths{});
  const ChainShape shape = span_shape(spec);
  const std::int64_t tokens = shape.tokens;
  const std::int64_t hidden = spec.shape.layers().front().inputs;
  const std::int64_t next = projected > 0 ? projected : hidden;
  LayerData data{{device, spec.dtype}};
  Operands& operands = data.operands;
  const std::int64_t stride = padded_columns(hidden) + padded_columns(next);
  auto* outputs =
      static_cast<std::uint16_t*>(operands.allocate_output(tokens, stride, stride).data);
  const auto norm = [&] {
    return Norm{.weight = {operands.random(1, hidden, kBiasScale).data, hidden}, .offset = 1};
  };
  LayerCall call{.dtype = spec.dtype,
                 .x = operands.random(tokens, shape.layers().front().inputs),
                 .residual = operands.random(tokens, hidden),
                 .norm = norm(),
                 .next_norm = norm(),
                 .out = {outputs, tokens, hidden, stride},
                 .next_out = {{outputs + padded_columns(hidden), tokens, next, stride}}};
  for (int sets = device.is_cpu() ? 1 : cold_weight_sets(shape); sets > 0; --sets) {
    const auto* layer = shape.layer_storage.data();
    if (attended > 0) call.out_proj = random_layer(operands, spec, *layer++);
    for (Layer& each : call.block.emplace()) each = random_layer(operands, spec, *layer++);
    if (projected > 0) call.next_proj = {random_layer(operands, spec, *layer)};
    data.calls.push_back(call);
  }
  return data;
}

RandomBlock::RandomBlock(Device device, const BlockSpec& spec) : operands_{device, spec.dtype} {
  const ChainShape& shape = spec.shape;
  const std::int64_t outputs = shape.layers().back().outputs;
  Chain chain{.operation = "random block", .dtype = spec.dtype, .layer_count = shape.layer_count};
  chain.out = operands_.allocate_output(shape.tokens, outputs, padded_columns(outputs));
  chain.x = operands_.random(shape.tokens, shape.layers().front().inputs);
  if (spec.residual) chain.residual = operands_.random(shape.tokens, outputs, kBiasScale);

  const int sets = device.is_cpu() ? 1 : cold_weight_sets(shape);
  for (int set = 0; set < sets; ++set) {
    for (int i = 0; i < shape.layer_count; ++i)
      chain.layers()[i] = random_layer(operands_, spec, shape.layers()[i]);
    chains_.push_back(chain);
  }
}

int RandomBlock::weight_sets(std::int64_t tokens) const {
  const std::int64_t hidden_bytes = tokens * chains_[0].layers()[0].weight.rows * kElementBytes;
  const bool activations_flush_l2 = static_cast<double>(hidden_bytes) >= kColdBytes;
  return activations_flush_l2 ? 1 : static_cast<int>(chains_.size());
}

Chain RandomBlock::chain(int weight_set, std::int64_t tokens) const {
  Chain chain = chains_.at(weight_set);
  chain.x.rows = chain.out.rows = tokens;
  if (chain.residual) chain.residual->rows = tokens;
  return chain;
}

ExpertData random_experts(Device device, const BlockSpec& spec) {
  refuse_vast_experts(spec);
  const LayerShape& first = spec.shape.layers()[0];
  const LayerShape& second = spec.shape.layers()[1];
  ExpertData data{.operands = {device, spec.dtype}};
  Operands& operands = data.operands;
  const ConstMatrix x = operands.random(spec.shape.tokens, first.inputs);
  const StoredWeights gate_up =
      operands.random_weights(first, spec.experts, first.weight_rows(), spec.quantization);
  const StoredWeights down =
      operands.random_weights(second, spec.experts, second.outputs, spec.quantization);
  data.arguments = {.dtype = spec.dtype,
                    .x = x,
                    .gate_up = gate_up.view,
                    .down = down.view,
                    .activation = first.activation,
                    .gated = first.gated,
                    .gate_up_scales = gate_up.scales,
                    .down_scales = down.scales};
  if (spec.biased) {
    data.arguments.gate_up_bias = operands.random(spec.experts, first.weight_rows(), kBiasScale);
    data.arguments.down_bias = operands.random(spec.experts, second.outputs, kBiasScale);
  }
  data.routing = skewed_routing(spec);
  if (!device.is_cpu()) {
    const int sets = ceil_div(cold_weight_sets(spec.shape), spec.top_k);
    data.rotations = std::min(spec.experts, std::max(sets, 2));
  }
  return data;
}

}  // namespace tilepipe
