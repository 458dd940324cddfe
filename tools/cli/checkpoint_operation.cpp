#include "checkpoint_operation.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "tilepipe/errors.hpp"

namespace tilepipe::cli {
namespace {

StoredWeights move_to(Operands& operands, checkpoint::HostWeight& weight) {
  const auto move = [&](auto& values) { return operands.upload(std::exchange(values, {})); };
  if (!weight.kind) return {weight.view_at(move(weight.values))};
  return {weight.view_at(move(weight.bytes)), weight.scales_at(move(weight.scales))};
}

/// The top_k of a softmax over all experts, in FP32. Of equal scores, the lower id wins.
HostRouting apply_router(const checkpoint::ExpertWeights& weights, const ConstMatrix& x) {
  const checkpoint::BlockShape& block = weights.shape;
  const Layer router{.weight = {weights.router.values.data(), block.experts, block.hidden}};
  const std::vector<float> all_logits =
      reference({"router", weights.formats.dtype, x, {router}, 1});
  if (!std::ranges::all_of(all_logits, [](float logit) { return std::isfinite(logit); })) {
    throw InvalidArgument("the router's scores for this input overflow FP32");
  }
  HostRouting routing{x.rows, block.top_k};
  std::vector<int> order(block.experts);
  for (std::int64_t token = 0; token < x.rows; ++token) {
    const auto logits = std::span(all_logits).subspan(token * block.experts, block.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int expert) { return logits[expert]; });
    const auto score = [&](int rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
    float total = 0;
    for (int rank = 0; rank < (weights.normalises ? block.top_k : block.experts); ++rank) {
      total += score(rank);
    }
    for (int rank = 0; rank < block.top_k; ++rank) {
      routing.ids.push_back(order[rank]);
      routing.weights.push_back(score(rank) / total);
    }
  }
  return routing;
}

}  // namespace

Operation checkpoint_operation(Device device, checkpoint::BlockWeights weights,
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
  MlpArguments arguments{.dtype = input.dtype,
                         .x = {operands.upload(input.values), tokens, block.hidden},
                         .activation = block.activation,
                         .up_bias = bias(weights.up),
                         .gate_bias = bias(weights.gate),
                         .down_bias = bias(weights.down),
                         .out = operands.allocate_output(tokens, block.hidden, block.hidden)};
  arguments.up = weight(weights.up, arguments.up_scales);
  arguments.down = weight(weights.down, arguments.down_scales);
  if (block.gated) arguments.gate = weight(weights.gate, arguments.gate_scales);
  return chain_operation(operands, {make_chain(arguments)});
}

Operation checkpoint_operation(Device device, checkpoint::ExpertWeights weights,
                               const checkpoint::Array& input) {
  const checkpoint::BlockShape& block = weights.shape;
  const std::int64_t tokens = std::ssize(input.values) / block.hidden;
  ExpertData data{.operands = {device, input.dtype},
                  .routing = apply_router(weights, {input.values.data(), tokens, block.hidden})};
  const StoredWeights gate_up = move_to(data.operands, weights.gate_up);
  const StoredWeights down = move_to(data.operands, weights.down);
  data.arguments = {.dtype = input.dtype,
                    .x = {data.operands.upload(input.values), tokens, block.hidden},
                    .gate_up = gate_up.view,
                    .down = down.view,
                    .activation = block.activation,
                    .gate_up_scales = gate_up.scales,
                    .down_scales = down.scales};
  return experts_operation(std::move(data));
}

}  // namespace tilepipe::cli
