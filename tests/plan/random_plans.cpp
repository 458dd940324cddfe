#include "random_plans.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "plan/plan_json.hpp"

namespace tilepipe {
namespace {

int random_size(Draw& draw, int most) {
  const int size = draw.between(1, draw.one_of({most, most, std::min(most, 70)}));
  if (draw.one_in(2)) return size;
  const int multiple = round_up(size, draw.one_of({8, 64, 128}));
  return std::clamp(multiple + draw.one_of({-1, 0, 0, 1}), 1, most);
}

StagePlan random_stage(Draw& draw, const Plan& plan, const LayerShape& layer) {
  const int step = tile_width_step(layer);
  const auto blocks = static_cast<int>(k_blocks(layer));
  StagePlan stage;
  stage.tile_width = plan.is_swapped() ? kTileRows : step * draw.between(1, kMaxTileWidth / step);
  stage.splits = draw.one_in(2) ? 1 : draw.between(1, std::min(blocks, kMaxSplits));
  stage.finisher_lead = draw.one_in(2) ? 0 : draw.between(0, blocks - stage.splits);
  stage.slot_depth = draw.one_of({1, 2, 4, 8});
  stage.band_tiles = std::min(plan.cluster_size, 2) * draw.one_of({1, 2, 3, 5, 16});
  stage.pairing = draw.one_of({Pairing::kSharedWeights, Pairing::kSharedTokens});
  stage.stream_weights = draw.one_in(2);
  stage.window_kib = draw.between(1, kRingBytes / 1024);
  stage.waiting_window_kib = draw.between(0, kRingBytes / 1024);
  stage.stagger_slots = draw.between(0, 2);
  return stage;
}

}  // namespace

MainLoop random_main_loop(Draw& draw) {
  return draw.one_of(
      {MainLoop::k16Bit, MainLoop::k16Bit, MainLoop::kFp8, MainLoop::kMxfp8, MainLoop::k4Bit});
}

ChainShape random_shape(Draw& draw, int most_tokens, int widest) {
  ChainShape shape{.tokens = random_size(draw, most_tokens),
                   .layer_count = draw.one_in(2) ? 2 : draw.between(1, kMaxLayers)};
  const bool may_transpose = draw.one_in(3);
  int inputs = random_size(draw, widest);
  for (int index = 0; index < shape.layer_count; ++index) {
    const int outputs = random_size(draw, widest);
    const bool gated = index == 0 && draw.one_in(2);
    shape.layer_storage[index] = {.inputs = inputs,
                                  .outputs = outputs,
                                  .gated = gated,
                                  .transposed = may_transpose && draw.one_in(2),
                                  .scattered_gate = gated && draw.one_in(4)};
    inputs = outputs;
  }
  return with_main_loop(shape, random_main_loop(draw));
}

Plan random_plan(Draw& draw, const ChainShape& shape) {
  Plan plan{.cluster_size = draw.one_of({1, 2, 2})};
  if (traits(shape.main_loop()).swapping == Swapping::kAlways ||
      (std::ranges::all_of(shape.layers(), can_swap) && draw.one_in(2))) {
    plan.token_width = round_up(draw.between(1, widest_token_tile(shape)), kTokenWidthStep);
  }
  // Each stage is drawn again until the chain up to it has no flaw.
  ChainShape start = shape;
  for (const LayerShape& layer : shape.layers()) {
    start.layer_count = ++plan.stage_count;
    do {
      plan.stages[plan.stage_count - 1] = random_stage(draw, plan, layer);
    } while (find_flaw(plan, start));
  }
  return plan;
}

std::string describe_case(const ChainShape& shape, const Plan& plan) {
  std::string text = fmt::format("precision {}, {} tokens, {}", static_cast<int>(shape.main_loop()),
                                 shape.tokens, shape.layers().front().inputs);
  for (const LayerShape& layer : shape.layers()) {
    text += fmt::format(" -> {}{}{}", layer.outputs, layer.gated ? " gated" : "",
                        layer.transposed ? " transposed" : "");
  }
  return text + ", " + nlohmann::json(plan).dump();
}

}  // namespace tilepipe
