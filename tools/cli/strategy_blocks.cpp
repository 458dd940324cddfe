#include "strategy_blocks.hpp"

#include <algorithm>

#include "parallel/overrides.hpp"

namespace tilepipe {
namespace {

std::optional<ConstScales> stored_scales(const std::optional<WeightScales>& weight) {
  return weight ? std::optional(weight->scales) : std::nullopt;
}

StageRole role_of(const ParallelPlan& plan, const Product& product) {
  const auto has_flags = [&](const Place& place) { return plan.buffers[place.buffer].has_flags; };
  return {.layer = plan.shards[product.shard].layer,
          .awaits_peer = product.input && has_flags(*product.input),
          .signals_peer = std::ranges::any_of(product.deliveries, has_flags, &Delivery::target)};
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

StrategyBlocks::StrategyBlocks(const RandomBlock& data, ParallelSetup setup) : data_(data) {
  const int sets = data.weight_sets(1);
  blocks_.reserve(sets);
  setup.weights_device = data.device();
  for (int set = 0; set < sets; ++set) {
    blocks_.push_back(build_from(data.chain(set, setup.max_tokens), setup));
    setup.share_with = &blocks_.front();
  }
}

Candidate StrategyBlocks::record(const Harness& harness, std::int64_t tokens,
                                 const ParallelOverrides& overrides) const {
  const Chain chain = data_.chain(0, tokens);
  return harness.record_calls(
      [=, blocks = blocks_](CUstream_st* stream, int set) {
        run(blocks[set], {chain.x, chain.residual, chain.out, stream}, overrides);
      },
      // A call on NaN leaves it in the devices' buffers. Else a tile that was read too early would
      // hold the right values, from the call before.
      [out = chain.out, data = data_, block = front()]() mutable {
        data.poison_output();
        block({.x = out, .out = out});
      });
}

ParallelProbe::ParallelProbe(const ParallelBlock& block, std::int64_t tokens) {
  const ParallelPlan& plan = plan_of(block, tokens);
  std::map<int, TraceLayout> layouts;
  std::map<int, std::size_t> first_records;
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    const Step& step = plan.steps[index];
    const std::int64_t rows = tokens_of(plan, step, tokens).size();
    if (step.kind != Step::Kind::kFused || rows == 0) continue;
    const ChainShape shape = shape_of(plan, step, rows);
    const Plan linked = linked_plan(shape, execution_of(block, step.device));
    overrides.steps[index].plan = linked;
    plans[step.device].push_back(describe(linked));
    TraceLayout& layout = layouts[step.device];
    first_records[index] = layout.record_count;
    RecordedLaunch& launch = layout.add(make_schedule(shape, linked), has_row_pass(plan, step));
    std::ranges::transform(step.products, launch.roles.begin(),
                           [&](const Product& product) { return role_of(plan, product); });
  }
  for (const auto& [index, first] : first_records) {
    const int device = plan.steps[index].device;
    buffers.try_emplace(device, execution_of(block, device).device, layouts[device]);
    overrides.steps[index].probe = Probe{buffers.at(device).data() + first};
  }
}

}  // namespace tilepipe
