#include "checkpoint_operation.hpp"

#include <optional>
#include <utility>

#include "core/number_format.hpp"

namespace tilepipe::cli {
namespace {

StoredWeights move_to(Operands& operands, checkpoint::HostWeight& weight) {
  const auto move = [&](auto& values) { return operands.upload(std::exchange(values, {})); };
  if (!weight.kind) return {weight.view_at(move(weight.values))};
  void* secondary = weight.secondary.empty() ? nullptr : operands.upload(weight.secondary);
  return {weight.view_at(move(weight.bytes)), weight.scales_at(move(weight.scales), secondary)};
}

std::vector<std::uint16_t> in_column_order(const std::vector<std::uint16_t>& x,
                                           const std::vector<std::int32_t>& order) {
  if (order.empty()) return x;
  std::vector<std::uint16_t> sorted;
  sorted.reserve(x.size());
  for (std::size_t row = 0; row < x.size(); row += order.size()) {
    for (const std::int32_t column : order) sorted.push_back(x[row + column]);
  }
  return sorted;
}

Operation dense_operation(Device device, checkpoint::BlockWeights& weights,
                          const checkpoint::Array& input) {
  Operands operands{device, input.dtype};
  const auto weight = [&](checkpoint::Projection& projection, std::optional<ConstScales>& scales) {
    const StoredWeights moved = move_to(operands, projection.weight);
    scales = moved.scales;
    return projection.transposed ? moved.first().transposed() : moved.first();
  };
  const auto bias = [&](const checkpoint::Projection& projection) -> std::optional<ConstVector> {
    if (projection.bias.values.empty()) return std::nullopt;
    return ConstVector{operands.upload(projection.bias.values), projection.bias.columns};
  };
  const checkpoint::BlockShape& block = weights.shape;
  const std::int64_t tokens = std::ssize(input.values) / block.hidden;
  MlpArguments arguments{
      .dtype = input.dtype,
      .x = {operands.upload(in_column_order(input.values, weights.up.weight.column_order)), tokens,
            block.hidden},
      .activation = block.activation,
      .up_bias = bias(weights.up),
      .gate_bias = bias(weights.gate),
      .down_bias = bias(weights.down),
      .out = operands.allocate_output(tokens, block.hidden, block.hidden),
      .clamp = weights.clamp};
  arguments.up = weight(weights.up, arguments.up_scales);
  arguments.down = weight(weights.down, arguments.down_scales);
  if (block.gated) arguments.gate = weight(weights.gate, arguments.gate_scales);
  return chain_operation(operands, {make_chain(arguments)});
}

struct RoutedInput {
  std::vector<std::uint16_t> x;
  HostRouting routing;
  std::vector<float> shared_weights = {};
};

RoutedInput route_input(const checkpoint::ExpertWeights& weights, const checkpoint::Array& input) {
  const std::int64_t hidden = weights.shape.hidden;
  RoutedInput routed{input.values, {std::ssize(input.values) / hidden, weights.shape.top_k}};
  HostRouting& routing = routed.routing;
  for (std::int64_t token = 0; token < routing.tokens; ++token) {
    std::uint16_t* row = &routed.x[token * hidden];
    const std::vector<float> x = to_floats(input.dtype, {row, 1, hidden});
    checkpoint::TokenRoute route = checkpoint::route_token(weights.router, x);
    if (weights.router.rule.weighs_input) {
      const float weight = std::exchange(route.weights.front(), 1);
      for (const float value : x) *row++ = from_float(input.dtype, weight * value);
    }
    routing.ids.insert(routing.ids.end(), route.ids.begin(), route.ids.end());
    routing.weights.insert(routing.weights.end(), route.weights.begin(), route.weights.end());
    routed.shared_weights.push_back(route.shared_weight);
  }
  return routed;
}

Operation routed_operation(Device device, DType dtype, checkpoint::ExpertWeights& weights,
                           const RoutedInput& input) {
  const checkpoint::BlockShape& block = weights.shape;
  ExpertData data{.operands = {device, dtype}, .routing = input.routing};
  const auto bias = [&](const checkpoint::HostWeight& rows) -> std::optional<ConstMatrix> {
    if (rows.values.empty()) return std::nullopt;
    return ConstMatrix{data.operands.upload(rows.values), rows.rows, rows.columns};
  };
  const StoredWeights gate_up = move_to(data.operands, weights.gate_up.weight);
  const StoredWeights down = move_to(data.operands, weights.down.weight);
  data.arguments = {.dtype = dtype,
                    .x = {data.operands.upload(input.x), input.routing.tokens, block.hidden},
                    .gate_up = gate_up.view,
                    .down = down.view,
                    .activation = block.activation,
                    .gated = block.gated,
                    .interleaved = weights.interleaved,
                    .clamp = weights.clamp,
                    .gate_up_bias = bias(weights.gate_up.bias),
                    .down_bias = bias(weights.down.bias),
                    .gate_up_scales = gate_up.scales,
                    .down_scales = down.scales};
  return experts_operation(std::move(data));
}

}  // namespace

std::vector<BlockPart> checkpoint_parts(Device device, checkpoint::LayerWeights weights,
                                        const checkpoint::Array& input) {
  std::vector<BlockPart> parts;
  std::vector<float> shared_weights;
  if (weights.experts) {
    RoutedInput routed = route_input(*weights.experts, input);
    parts.push_back(
        {weights.experts->shape, routed_operation(device, input.dtype, *weights.experts, routed)});
    shared_weights = std::move(routed.shared_weights);
  }
  if (weights.dense) {
    parts.push_back(
        {weights.dense->shape, dense_operation(device, *weights.dense, input), shared_weights});
  }
  return parts;
}

}  // namespace tilepipe::cli
