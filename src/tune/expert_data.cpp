#include "tune/expert_data.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/refuse.hpp"
#include "tune/random_block.hpp"

namespace tilepipe {
namespace {

/// Before any size in bytes could overflow.
void refuse_vast_experts(const ExpertShape& shape) {
  const LayerShape& first = shape.chain.layers()[0];
  const double weights = static_cast<double>(first.inputs * first.weight_rows()) * shape.experts;
  if (weights > 0x1p56 || shape.slots() > kMaxSlots) {
    refuse("moe", "{} experts of {} x {} with {} ids are too large", shape.experts,
           first.weight_rows(), first.inputs, shape.slots());
  }
}

}  // namespace

HostRouting skewed_routing(const ExpertShape& shape) {
  std::mt19937 engine;
  const auto uniform = [&] { return (static_cast<double>(engine()) + 1) * 0x1p-32; };
  HostRouting routing{shape.chain.tokens, shape.top_k};
  std::vector<std::pair<double, int>> arrivals(shape.experts);
  for (std::int64_t token = 0; token < routing.tokens; ++token) {
    // Each expert arrives at the rate of its popularity, and the first ones are taken.
    for (int expert = 0; expert < shape.experts; ++expert) {
      arrivals[expert] = {-std::log(uniform()) * (expert + 1), expert};
    }
    std::ranges::partial_sort(arrivals, arrivals.begin() + std::min(shape.top_k, shape.experts));
    for (int choice = 0; choice < shape.top_k; ++choice) {
      routing.ids.push_back(arrivals[choice % shape.experts].second);
      routing.weights.push_back(static_cast<float>((0.5 + uniform()) / shape.top_k));
    }
  }
  return routing;
}

ExpertSpec quantized(ExpertSpec spec, const std::optional<Quantization>& kind) {
  spec.quantization = kind;
  spec.shape.chain = with_precision(spec.shape.chain, precision_of(kind));
  return spec;
}

ExpertData random_experts(Device device, const ExpertSpec& spec) {
  const ExpertShape& shape = spec.shape;
  refuse_vast_experts(shape);
  ExpertData data{.device = device};
  const auto add = [&](std::int64_t rows, std::int64_t columns, float scale) {
    const std::int64_t stride = round_up(columns, 16 / kElementBytes);
    const Buffer& buffer = data.buffers.emplace_back(device, rows * stride * kElementBytes);
    const auto seed = static_cast<std::uint32_t>(data.buffers.size());
    if (rows > 0) fill_random(device, spec.dtype, buffer, scale, seed);
    return ConstMatrix{buffer.data(), rows, columns, stride};
  };
  const auto add_weights = [&](const LayerShape& layer, std::optional<ConstScales>& scales) {
    if (spec.quantization) {
      const QuantizedWeights made =
          random_quantized(device, *spec.quantization, shape.experts, layer.weight_rows(),
                           layer.inputs, data.buffers);
      scales = made.scales;
      return made.bytes;
    }
    const std::int64_t rows = layer.transposed ? layer.inputs : layer.weight_rows();
    const std::int64_t columns = layer.transposed ? layer.weight_rows() : layer.inputs;
    ConstMatrix one =
        add(shape.experts * rows, columns, 1.0F / std::sqrt(static_cast<float>(layer.inputs)));
    one.rows = rows;
    const std::int64_t stride = rows * one.row_stride;
    if (layer.transposed) one = one.transposed();
    return ConstMatrices{one.data, shape.experts,  one.rows,         one.columns,
                         stride,   one.row_stride, one.column_stride};
  };

  const LayerShape& first = shape.chain.layers()[0];
  const LayerShape& second = shape.chain.layers()[1];
  data.arguments = {.dtype = spec.dtype,
                    .x = add(shape.chain.tokens, first.inputs, 1.0F),
                    .activation = first.activation,
                    .gated = first.gated};
  data.arguments.gate_up = add_weights(first, data.arguments.gate_up_scales);
  data.arguments.down = add_weights(second, data.arguments.down_scales);
  if (spec.biased) {
    data.arguments.gate_up_bias = add(shape.experts, first.weight_rows(), kBiasScale);
    data.arguments.down_bias = add(shape.experts, second.outputs, kBiasScale);
  }
  data.routing = skewed_routing(shape);
  if (!device.is_cpu()) {
    const int sets = ceil_div(cold_weight_sets(shape.chain), shape.top_k);
    data.rotations = std::min(shape.experts, std::max(sets, 2));
  }
  return data;
}

}  // namespace tilepipe
