#include "plan/planner.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "plan/checker.hpp"
#include "plan/cost_model.hpp"
#include "random_plans.hpp"

namespace tilepipe {
namespace {

constexpr int kCandidates = 6;

PlanTarget h100(int sms, const KernelSpec& kernel = kHopperSpec) {
  return {kernel, machine_for("H100"), sms};
}

ChainShape llama(std::int64_t tokens, MainLoop loop = MainLoop::k16Bit) {
  return with_main_loop(mlp_shape(tokens, 4096, 14336, Activation::kSilu, true), loop);
}

void check_plans_for(const ChainShape& shape, const PlanTarget& target) {
  SCOPED_TRACE(testing::Message() << target.sms << " SMs");
  std::vector<Plan> plans = ranked_plans(shape, target, kCandidates);
  ASSERT_FALSE(plans.empty());
  EXPECT_LE(plans.size(), kCandidates);
  EXPECT_TRUE(plans.front() == choose_plan(shape, target)) << describe_case(shape, plans[0]);
  for (const Plan& plan : plans) {
    EXPECT_EQ(std::ranges::count(plans, plan), 1) << describe_case(shape, plan);
  }
  plans.push_back(choose_plan(shape, target, {.pipelined = false}));
  for (const Plan& plan : plans) {
    EXPECT_EQ(check_plan(plan, shape).value_or(""), "") << describe_case(shape, plan);
    // A cluster that is larger than the limit on SMs would break that limit.
    EXPECT_LE(plan.cluster_size, target.sms) << describe_case(shape, plan);
  }
}

TEST(Planner, GivesDistinctSoundPlansForEverySmCount) {
  for (int sms = 1; sms <= 132 && !HasFailure(); ++sms) {
    Draw draw(sms);
    check_plans_for(random_shape(draw, 1500, 3000), h100(sms));
  }
}

TEST(Planner, GivesDistinctSoundPlansForAWholeGpu) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    Draw draw(1000 + seed);
    const ChainShape shape = random_shape(draw, 1500, draw.one_of({100, 12'000}));
    check_plans_for(shape, {kHopperSpec, machine_for(draw.one_of({"H100", "H200"})), 132});
  }
}

TEST(Planner, GivesDistinctSoundPlansForLinkedLayers) {
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    Draw draw(2000 + seed);
    ChainShape shape = random_shape(draw, 1500, 3000);
    shape.layer_storage[draw.between(0, shape.layer_count - 1)].link = Link::kTiles;
    check_plans_for(shape, h100(66));
  }
}

/// These have too many tasks to visit.
TEST(Planner, GivesFlawlessPlansForHugeShapes) {
  for (const std::int64_t tokens : {160'001, 1 << 24}) {
    const ChainShape shape = mlp_shape(tokens, 8192, 28672, Activation::kSilu, true);
    for (const Plan& plan : ranked_plans(shape, h100(132), kCandidates)) {
      EXPECT_EQ(find_flaw(plan, shape).value_or(""), "") << describe_case(shape, plan);
    }
  }
}

TEST(Planner, GivesDistinctSoundPlansForThePortableKernel) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    Draw draw(3000 + seed);
    const ChainShape shape = with_main_loop(random_shape(draw, 1500, 3000), MainLoop::k16Bit);
    const PlanTarget target = h100(draw.between(1, 170), kPortableSpec);
    check_plans_for(shape, target);
    for (const Plan& plan : ranked_plans(shape, target, 96)) EXPECT_EQ(plan.cluster_size, 1);
  }
}

TEST(Planner, GivesFlawlessPlansForAnyFiguresThatAMachineFileMayHold) {
  for (const int figure : {1, 65535}) {
    Machine machine = machine_for("H100");
    machine.planning = {figure, figure, figure, figure, 1, figure, figure, figure};
    machine.main_loops.fill({0, 0, 0, 0, figure, figure, figure});
    machine.portable.prefetch_kib = figure;
    for (int seed = 0; seed < 40; ++seed) {
      Draw draw(4000 + seed);
      const ChainShape shape = random_shape(draw, 1500, 3000);
      EXPECT_EQ(find_flaw(choose_plan(shape, {kHopperSpec, machine, 132}), shape), std::nullopt);
      const ExpertShape experts{llama(draw.between(1, 9000), random_main_loop(draw)), 8, 2};
      for (const KernelSpec* kernel : {&kHopperSpec, &kPortableSpec}) {
        EXPECT_EQ(find_flaw(choose_plan(experts, {*kernel, machine, 132}), experts), std::nullopt);
      }
    }
  }
}

TEST(Planner, RemembersEachRequestApart) {
  const ChainShape shape = llama(256);
  const Plan usual = choose_plan(shape, h100(132));
  EXPECT_NE(choose_plan(shape, h100(1)), usual);
  EXPECT_NE(choose_plan(shape, h100(132, kPortableSpec)), usual);
  EXPECT_NE(choose_plan(shape, h100(132), {.batch_invariant = true}), usual);
  EXPECT_NE(choose_plan(ExpertShape{shape, 64, 2}, h100(132)),
            choose_plan(ExpertShape{shape, 4, 2}, h100(132)));
  // One object, with other figures from one call to the next.
  Machine machine = machine_for("H100");
  EXPECT_EQ(choose_plan(shape, {kHopperSpec, machine, 132}), usual);
  machine.planning.streamed_tokens = 1;
  EXPECT_NE(choose_plan(shape, {kHopperSpec, machine, 132}), usual);
  EXPECT_EQ(choose_plan(shape, h100(132)), usual);
}

/// What decides the order in which a row is added up: the operands' sides and the pieces of K.
std::vector<int> summation_order(const Plan& plan) {
  std::vector<int> order{plan.is_swapped() ? 1 : 0};
  for (const StagePlan& stage : plan.stages)
    order.insert(order.end(), {stage.splits, stage.finisher_lead});
  return order;
}

TEST(Planner, KeepsOneSummationOrderAtEveryTokenCountIfAsked) {
  const auto count_orders = [](MainLoop loop, const PlanTarget& target, bool batch_invariant) {
    std::set<std::vector<int>> orders;
    for (const int tokens : {1, 16, 64, 72, 200, 256, 777, 4096, 1 << 20}) {
      const ChainShape shape = llama(tokens, loop);
      for (const Workload& workload : {Workload(shape), Workload(ExpertShape{shape, 8, 2})}) {
        for (const Plan& plan :
             ranked_plans(workload, target, 24, {.batch_invariant = batch_invariant}))
          orders.insert(summation_order(plan));
      }
    }
    return orders.size();
  };
  for (const MainLoop loop : kMainLoops) {
    EXPECT_GT(count_orders(loop, h100(132), false), 1) << traits(loop).name;
    EXPECT_EQ(count_orders(loop, h100(132), true), 1) << traits(loop).name;
  }
  EXPECT_EQ(count_orders(MainLoop::k16Bit, h100(108, kPortableSpec), true), 1);
}

TEST(Planner, NarrowsTheTilesOfExpertsOnlyToFillTheGpu) {
  const auto down_width = [](int tokens, int sms) {
    return choose_plan(ExpertShape{llama(tokens), 8, 2}, h100(sms)).stages[1].tile_width;
  };
  EXPECT_EQ(down_width(1, 132), 64);
  EXPECT_EQ(down_width(1, 32), 128);
  EXPECT_EQ(down_width(128, 132), 256);
}

TEST(Planner, OffersTheTunerEveryPairOfWidthsForExperts) {
  std::set<std::pair<int, int>> widths;
  for (const Plan& plan : ranked_plans(ExpertShape{llama(16), 8, 2}, h100(132), 96))
    widths.emplace(plan.stages[0].tile_width, plan.stages[1].tile_width);
  EXPECT_EQ(widths.size(), 2 * 4);  // A gated tile has whole chunks of both weights.
}

TEST(CostModel, ChargesExpertsForEveryWeightThatTheyUse) {
  const Machine& machine = machine_for("H100");
  for (const int top_k : {2, 8}) {
    const ExpertShape experts{llama(1), 64, top_k};
    const double time_us = predict_us(kHopperSpec, machine, plan_shape(experts),
                                      choose_plan(experts, h100(132)), 0, 2);
    const double reading_us = top_k * fewest_bytes(experts.chain) / (machine.dram_gb_per_s * 1e3);
    EXPECT_GT(time_us, reading_us);
    EXPECT_LT(time_us, 1.25 * reading_us);
  }
}

TEST(CostModel, PrefersCublasLtOnlyWhereItIsQuickerAndHasTheRange) {
  const auto prefers = [](DType dtype, const ChainShape& shape) {
    const PlanTarget target = h100(132);
    return prefers_cublaslt(target.machine, dtype, shape, choose_timed_plan(shape, target).time_us);
  };
  const ChainShape small = mlp_shape(256, 1024, 3072, Activation::kSilu, true);
  EXPECT_TRUE(prefers(DType::kBFloat16, small));
  EXPECT_FALSE(prefers(DType::kBFloat16, llama(128)));
  EXPECT_FALSE(prefers(DType::kBFloat16, with_main_loop(small, MainLoop::kFp8)));
  EXPECT_FALSE(prefers(DType::kFloat16, small));
  EXPECT_TRUE(prefers(DType::kFloat16, mlp_shape(256, 1024, 3072, Activation::kIdentity, false)));
}

TEST(CostModel, GivesUpOnlyOnPlansThatWouldLose) {
  for (int seed = 0; seed < 60; ++seed) {
    Draw draw(5000 + seed);
    const PlanShape shape = plan_shape(random_shape(draw, 3000, 12'000));
    const Machine& machine = machine_for("H100");
    for (const Plan& plan : ranked_plans(shape.chain, h100(132), 24)) {
      EXPECT_LE(
          predict_us(kHopperSpec, machine, shape, plan, 0, plan.stage_count, /*give_up_us=*/0),
          predict_us(kHopperSpec, machine, shape, plan, 0, plan.stage_count))
          << describe_case(shape.chain, plan);
    }
  }
}

}  // namespace
}  // namespace tilepipe
