#include "plan/planner.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "plan/checker.hpp"
#include "random_plans.hpp"

namespace tilepipe {
namespace {

constexpr int kCandidates = 6;

void check_plans_for(const ChainShape& shape, const Machine& machine) {
  SCOPED_TRACE(testing::Message() << machine.sms << " SMs");
  std::vector<Plan> plans = candidate_plans(shape, machine, kCandidates);
  ASSERT_FALSE(plans.empty());
  EXPECT_LE(plans.size(), kCandidates);
  EXPECT_TRUE(plans.front() == choose_plan(shape, machine, true)) << describe_case(shape, plans[0]);
  for (const Plan& plan : plans) {
    EXPECT_EQ(std::ranges::count(plans, plan), 1) << describe_case(shape, plan);
  }
  plans.push_back(choose_plan(shape, machine, false));
  for (const Plan& plan : plans) {
    EXPECT_EQ(check_plan(plan, shape).value_or(""), "") << describe_case(shape, plan);
    // A cluster that is larger than the limit on SMs would break that limit.
    EXPECT_LE(plan.cluster_size, machine.sms) << describe_case(shape, plan);
  }
}

TEST(Planner, GivesDistinctSoundPlansForEverySmCount) {
  for (int sms = 1; sms <= 132 && !HasFailure(); ++sms) {
    Draw draw(sms);
    check_plans_for(random_shape(draw, 1500, 3000), machine_for("H100", sms));
  }
}

TEST(Planner, GivesDistinctSoundPlansForAWholeGpu) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    Draw draw(1000 + seed);
    const ChainShape shape = random_shape(draw, 1500, draw.one_of({100, 12'000}));
    check_plans_for(shape, machine_for(draw.one_of({"H100", "H200"}), 132));
  }
}

TEST(Planner, GivesDistinctSoundPlansForLinkedLayers) {
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    Draw draw(2000 + seed);
    ChainShape shape = random_shape(draw, 1500, 3000);
    shape.layer_storage[draw.between(0, shape.layer_count - 1)].link = Link::kTiles;
    check_plans_for(shape, machine_for("H100", 66));
  }
}

/// These have too many tasks to visit.
TEST(Planner, GivesFlawlessPlansForHugeShapes) {
  for (const std::int64_t tokens : {160'001, 1 << 24}) {
    const ChainShape shape = mlp_shape(tokens, 8192, 28672, Activation::kSilu, true);
    for (const Plan& plan : candidate_plans(shape, machine_for("H100", 132), kCandidates)) {
      EXPECT_EQ(find_flaw(plan, shape).value_or(""), "") << describe_case(shape, plan);
    }
  }
}

}  // namespace
}  // namespace tilepipe
