#include "parallel_testbed.hpp"

#include <algorithm>

namespace tilepipe::cli {
namespace {

std::optional<ConstScales> stored_scales(const std::optional<WeightScales>& weight) {
  return weight ? std::optional(weight->scales) : std::nullopt;
}

}  // namespace

ParallelBlock build_from(const Chain& chain, const ParallelSetup& setup,
                         const BuildOverrides& overrides) {
  const Layer& first = chain.layers().front();
  const Layer& last = chain.layers().back();
  if (chain.layer_count == 2) {
    const MlpWeights weights{.dtype = chain.dtype,
                             .up = first.weight,
                             .down = last.weight,
                             .activation = first.activation,
                             .gate = first.gate,
                             .up_bias = first.bias,
                             .gate_bias = first.gate_bias,
                             .down_bias = last.bias,
                             .up_scales = stored_scales(first.scales),
                             .gate_scales = stored_scales(first.gate_scales),
                             .down_scales = stored_scales(last.scales)};
    return build(weights, setup, overrides);
  }
  std::vector<ConstMatrix> weights;
  std::vector<std::optional<ConstScales>> scales;
  for (const Layer& layer : chain.layers()) {
    weights.push_back(layer.weight);
    scales.push_back(stored_scales(layer.scales));
  }
  return build(ChainWeights{chain.dtype, weights, first.activation, scales}, setup, overrides);
}

StrategyChoice choice_at(const ParallelBlock& block, std::int64_t tokens) {
  return *std::ranges::lower_bound(block.choices(), tokens, {}, &StrategyChoice::most_tokens);
}

ParallelTestbed::ParallelTestbed(RandomBlock& data, const Timer& timer, ParallelSetup setup)
    : data_(data), timer_(timer) {
  const int sets = data.weight_sets(1);
  blocks_.reserve(sets);
  setup.weights_device = data.device();
  for (int set = 0; set < sets; ++set) {
    blocks_.push_back(build_from(data.chain(set, setup.max_tokens), setup));
    setup.share_with = &blocks_.front();
  }
}

Recording ParallelTestbed::record(std::int64_t tokens, const ParallelOverrides& overrides) const {
  const Chain chain = data_.chain(0, tokens);
  return timer_.record(data_.weight_sets(tokens), [=, this](CUstream_st* stream, int weight_set) {
    run(blocks_[weight_set], {chain.x, chain.residual, chain.out, stream}, overrides);
  });
}

double ParallelTestbed::error_of(const Recording& recording, Testbed& testbed, double duration_us) {
  // Else a tile that was read too early would hold the right values, from the call before.
  const Matrix& out = testbed.chain().out;
  data_.poison_output();
  block()({.x = out, .out = out});
  const double error = testbed.error_of(recording, duration_us);
  check();
  return error;
}

}  // namespace tilepipe::cli
