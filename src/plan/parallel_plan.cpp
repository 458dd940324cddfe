// Questions about a parallel plan. parallel_planner.cpp makes one.
#include "plan/parallel_plan.hpp"

#include <algorithm>

#include "plan/peer_sums.hpp"

namespace tilepipe {
namespace {

bool feeds_another_device(const ParallelPlan& plan, const Step& step) {
  return std::ranges::any_of(step.products.back().deliveries, [&](const Delivery& delivery) {
    const BufferPlan& buffer = plan.buffers[delivery.target.buffer];
    return buffer.has_flags && buffer.device != step.device;
  });
}

}  // namespace

std::int64_t most_summed_tokens(const ParallelPlan& plan) {
  const std::int64_t pairs =
      most_summed_words(plan.topology.devices) / plan.shape.layers().back().outputs;
  return smaller(2 * pairs, kMaxDecodeTokens);
}

std::vector<int> micro_batch_counts(const ParallelPlan& plan, std::int64_t tokens) {
  // A launch runs its stages one after another, so a device with several feeds the next one late.
  const auto feeds_late = [&](const Step& step) {
    return step.products.size() > 1 && feeds_another_device(plan, step);
  };
  const bool gains =
      plan.strategy == Strategy::kMicroBatch ||
      (plan.strategy == Strategy::kPipeline && std::ranges::any_of(plan.steps, feeds_late));
  constexpr int kMostMicroBatches = 32;
  std::vector<int> counts{1};
  while (gains && counts.back() < kMostMicroBatches &&
         2 * counts.back() <= ceil_div(tokens, kTileRows)) {
    counts.push_back(2 * counts.back());
  }
  return counts;
}

int queue_of(const ParallelPlan& plan, const Step& step) {
  return step.device + (step.on_copy_engine ? plan.topology.devices : 0);
}

int queue_count(const ParallelPlan& plan) {
  return plan.topology.devices * (std::ranges::any_of(plan.steps, &Step::on_copy_engine) ? 2 : 1);
}

std::vector<Place> reads_of(const Step& step) {
  std::vector<Place> places = step.addends;
  if (step.residual) places.push_back(*step.residual);
  for (const Product& product : step.products) {
    if (product.input) places.push_back(*product.input);
  }
  return places;
}

std::vector<Place> writes_of(const Step& step) {
  std::vector<Place> places = step.targets;
  for (const Product& product : step.products) {
    for (const Delivery& delivery : product.deliveries) places.push_back(delivery.target);
  }
  return places;
}

bool has_row_pass(const ParallelPlan& plan, const Step& step) {
  if (!traits(plan.shape.main_loop()).quantizes_activations() || step.products.empty())
    return false;
  const std::optional<Place>& input = step.products.front().input;
  return input && !plan.buffers[input->buffer].is_fp8;
}

Span tokens_of(const ParallelPlan& plan, const Step& step, std::int64_t tokens) {
  const auto start_of = [&](int micro_batch) {
    const std::int64_t tiles =
        ceil_div(ceil_div(tokens, kTileRows) * micro_batch, plan.micro_batches);
    return std::min(tokens, tiles * kTileRows);
  };
  return {start_of(step.micro_batch), start_of(step.micro_batch + 1)};
}

ChainShape shape_of(const ParallelPlan& plan, const Step& step, std::int64_t tokens) {
  const bool is_fused = step.kind == Step::Kind::kFused;
  const bool is_pipeline = plan.strategy != Strategy::kTensorPipelined && plan.topology.devices > 1;
  ChainShape shape{.tokens = tokens_of(plan, step, tokens).size()};
  for (const Product& product : step.products) {
    const Shard& shard = plan.shards[product.shard];
    const LayerShape& whole = plan.shape.layers()[shard.layer];
    LayerShape& layer = shape.layer_storage[shape.layer_count++];
    const bool feeds_fp8 = product.deliveries.empty()
                               ? traits(whole.main_loop).quantizes_activations()
                               : plan.buffers[product.deliveries.front().target.buffer].is_fp8;
    layer = {.inputs = shard.inputs.size(),
             .outputs = product.outputs.size(),
             .gated = whole.gated,
             .activation = product.finishes ? whole.activation : Activation::kIdentity,
             .has_outlets = is_fused && !product.deliveries.empty(),
             .main_loop = whole.main_loop,
             .quantizes_output = feeds_fp8};
    if (layer.has_outlets) layer.link = is_pipeline ? Link::kRows : Link::kTiles;
  }
  return shape;
}

}  // namespace tilepipe
