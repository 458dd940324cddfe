// What makes a plan unfit, its JSON form, and the workspace that it may count on.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "plan/bound_chain.hpp"
#include "plan/plan_json.hpp"
#include "random_plans.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

Plan parse(std::string_view text) {
  return nlohmann::json::parse(text).get<Plan>();
}

/// One layer with ten K blocks.
ChainShape layer_shape(std::int64_t tokens, LayerShape layer = {640, 512}) {
  return {tokens, 1, {layer}};
}

void expect_flaw(const ChainShape& shape, const Plan& plan, std::string_view words) {
  const std::string flaw = find_flaw(plan, shape).value_or("no flaw");
  EXPECT_NE(flaw.find(words), std::string::npos) << flaw << ", and not: " << words;
}

void expect_stage_flaw(const StagePlan& stage, std::string_view words) {
  expect_flaw(layer_shape(200), {1, 1, {stage}}, words);
}

Plan swapped(int token_width) {
  return {1, 1, {StagePlan{.tile_width = kTileRows}}, token_width};
}

TEST(FindFlaw, NamesAStageFieldThatIsJustOutOfRange) {
  expect_stage_flaw({.tile_width = 0}, "tile_width is 0");
  expect_stage_flaw({.tile_width = 24}, "tile_width is 24");
  expect_stage_flaw({.tile_width = 272}, "tile_width is 272");
  expect_stage_flaw({.splits = 0}, "splits is 0");
  expect_stage_flaw({.splits = 9}, "splits is 9");
  expect_stage_flaw({.splits = 8, .finisher_lead = 2}, "no flaw");
  expect_stage_flaw({.splits = 8, .finisher_lead = 3}, "finisher_lead 3");
  expect_stage_flaw({.finisher_lead = -1}, "finisher_lead -1");
  expect_stage_flaw({.slot_depth = 0}, "slot_depth is 0");
  expect_stage_flaw({.tile_width = 16, .slot_depth = 3}, "slot_depth is 3");
  expect_stage_flaw({.tile_width = 128, .slot_depth = 2}, "no flaw");
  expect_stage_flaw({.tile_width = 144, .slot_depth = 2}, "slot_depth is 2");
  expect_stage_flaw({.band_tiles = 0}, "group_rows is 0");
  expect_stage_flaw({.window_kib = 0}, "window_kib is 0");
  expect_stage_flaw({.window_kib = 193}, "window_kib is 193");
  expect_stage_flaw({.waiting_window_kib = -1}, "waiting_window_kib is -1");
  expect_stage_flaw({.stagger_slots = 4}, "stagger_slots is 4");
}

TEST(FindFlaw, RefusesStagesAndClustersThatDoNotFit) {
  expect_flaw(layer_shape(200), {1, 2}, "2 stages, but the chain has 1");
  expect_flaw(layer_shape(200), {0, 1}, "cluster_size is 0");
  expect_flaw(layer_shape(200), {3, 1}, "cluster_size is 3");
  expect_flaw(layer_shape(200), {2, 1, {StagePlan{.band_tiles = 3}}}, "group_rows is 3");
  expect_flaw(mlp_shape(8, 640, 64, Activation::kRelu, false),
              {1, 2, {StagePlan{.splits = 2}, StagePlan{.splits = 2}}}, "in stage 1, splits is 2");
}

TEST(FindFlaw, WantsWholeSquaresOfTransposedWeights) {
  const Plan plan{1, 1, {StagePlan{.tile_width = 192}}};
  expect_flaw(layer_shape(8, {640, 512, false, true}), plan, "no flaw");
  expect_flaw(layer_shape(8, {640, 512, true, true}), plan, "a multiple of 128");
}

TEST(FindFlaw, RefusesSwappedPlansThatDoNotFit) {
  expect_flaw(layer_shape(193), swapped(200), "no flaw");
  expect_flaw(layer_shape(192), swapped(200), "token_width is 200");
  expect_flaw(layer_shape(999), swapped(264), "token_width is 264");
  expect_flaw(layer_shape(200), swapped(12), "token_width is 12");
  expect_flaw(layer_shape(200), swapped(-8), "token_width is -8");
  expect_flaw(layer_shape(200), {1, 1, {}, 8}, "tile_width is 256");
  for (const LayerShape& layer :
       {LayerShape{640, 512, false, true}, LayerShape{640, 516, true},
        LayerShape{.inputs = 640, .outputs = 512, .gated = true, .scattered_gate = true}}) {
    expect_flaw(layer_shape(200, layer), swapped(8), "token_width is set");
  }
}

TEST(FindFlaw, BoundsTheTasksAndTheSplitSums) {
  const Plan halves{1, 1, {StagePlan{.splits = 2}}};
  const std::int64_t most_tokens = kMaxPartialBytes / 512 / sizeof(float);
  expect_flaw(layer_shape(most_tokens), halves, "no flaw");
  expect_flaw(layer_shape(most_tokens + 1), halves, "the split-K partials take");
  expect_flaw(layer_shape(1 << 30, {640, 1 << 20}), {1, 1}, "tasks");
}

TEST(PlanJson, RoundTripsEveryField) {
  for (int seed = 0; seed < 200; ++seed) {
    Draw draw(seed);
    const ChainShape shape = random_shape(draw, 1000, 1000);
    const Plan plan = random_plan(draw, shape);
    ASSERT_TRUE(parse(nlohmann::json(plan).dump()) == plan) << describe_case(shape, plan);
  }
}

TEST(PlanJson, GivesMissingFieldsTheirDefaults) {
  const Plan expected{1, 2, {StagePlan{}, StagePlan{.splits = 3}}};
  EXPECT_TRUE(parse(R"({"stages": [{}, {"splits": 3}]})") == expected);
}

TEST(PlanJson, RefusesValuesThatItWouldHaveToChange) {
  for (const std::string_view text :
       {R"({"stages": [{"splits": 1.5}]})", R"({"stages": [{"splits": 4294967297}]})",
        R"({"stages": [{"splits": "2"}]})", R"({"stages": [{"pairing": "both"}]})",
        R"({"stages": [], "token_width": -8})", R"({"stages": {}})",
        R"({"stages": [{}, {}, {}, {}, {}, {}, {}, {}, {}]})"}) {
    EXPECT_THROW(parse(text), InvalidArgument) << text;
  }
}

struct WorkspaceBytes {
  std::size_t total;
  std::size_t partials;
};

WorkspaceBytes workspace_of(const ChainShape& shape) {
  const Chain chain{};
  Arena arena;
  const auto partials =
      reinterpret_cast<std::uintptr_t>(bind_workspace(chain, shape, arena).partials);
  return {arena.bytes_needed(), reinterpret_cast<std::uintptr_t>(arena.take(0)) - partials};
}

TEST(BindWorkspace, HasRoomForTheSumsOfEveryFlawlessPlan) {
  for (int seed = 0; seed < 5000; ++seed) {
    Draw draw(seed);
    const ChainShape shape = random_shape(draw, 2000, draw.one_of({600, 20'000}));
    Plan plan = random_plan(draw, shape);
    for (int index = 0; index < plan.stage_count; ++index) {  // As many pieces as are allowed.
      StagePlan& stage = plan.stages[index];
      stage.finisher_lead = 0;
      stage.splits = kMaxSplits;
      while (find_flaw(plan, shape)) --stage.splits;
    }
    ASSERT_LE(make_schedule(shape, plan).partial_floats * sizeof(float),
              workspace_of(shape).partials)
        << describe_case(shape, plan);
  }
}

TEST(BindWorkspace, NeverShrinksAsTokensGrow) {
  for (int seed = 0; seed < 100; ++seed) {
    Draw draw(seed);
    ChainShape shape = random_shape(draw, 1, draw.one_of({600, 20'000}));
    for (std::size_t before = 0; shape.tokens < 200'000; shape.tokens += 1 + shape.tokens / 300) {
      const std::size_t bytes = workspace_of(shape).total;
      ASSERT_GE(bytes, before) << describe_case(shape, {});
      before = bytes;
    }
  }
}

}  // namespace
}  // namespace tilepipe
