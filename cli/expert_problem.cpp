#include "expert_problem.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "checkpoint_block.hpp"
#include "tilepipe/errors.hpp"
#include "tune/reference.hpp"

namespace tilepipe::cli {
namespace {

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

ExpertSpec expert_spec_of(const Model& model, DType dtype, std::int64_t tokens) {
  const checkpoint::BlockShape& block = model.block;
  const ChainShape chain =
      mlp_shape(tokens, block.hidden, block.intermediate, block.activation, block.gated);
  return quantized(ExpertSpec{dtype, {chain, block.experts, block.top_k}, block.bias},
                   model.weights.quantization);
}

ExpertData checkpoint_experts(Device device, checkpoint::ExpertWeights weights,
                              const checkpoint::Array& input) {
  const checkpoint::BlockShape& block = weights.shape;
  const std::int64_t tokens = std::ssize(input.values) / block.hidden;
  ExpertData data{.device = device,
                  .routing = apply_router(weights, {input.values.data(), tokens, block.hidden})};
  const DeviceWeight gate_up = move_to(device, weights.gate_up, data.buffers);
  const DeviceWeight down = move_to(device, weights.down, data.buffers);
  const Buffer& x = data.buffers.emplace_back(uploaded(device, input.values));
  data.arguments = {.dtype = weights.formats.dtype,
                    .x = {x.data(), tokens, block.hidden},
                    .gate_up = gate_up.view,
                    .down = down.view,
                    .activation = block.activation,
                    .gate_up_scales = gate_up.scales,
                    .down_scales = down.scales};
  return data;
}

}  // namespace tilepipe::cli
