#include "plan/checker.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "random_plans.hpp"

namespace tilepipe {
namespace {

void check_random_plans(int cases, int most_tokens, int widest) {
  int swapped = 0;
  for (int seed = 0; seed < cases; ++seed) {
    Draw draw(seed);
    const ChainShape shape = random_shape(draw, most_tokens, widest);
    const Plan plan = random_plan(draw, shape);
    swapped += plan.is_swapped() ? 1 : 0;
    ASSERT_EQ(check_plan(plan, shape).value_or(""), "") << describe_case(shape, plan);
  }
  EXPECT_GT(swapped, cases / 10);
}

TEST(RandomPlans, PassTheChecker) {
  check_random_plans(4000, 1200, 900);
}

TEST(RandomPlans, PassTheCheckerWithManyTokens) {
  check_random_plans(300, 20'000, 400);
}

TEST(RandomPlans, PassTheCheckerWithWideLayers) {
  check_random_plans(100, 300, 15'000);
}

/// No plan may ask for these yet, so check_plan() would refuse them.
TEST(RandomPlans, PassTheCheckerInLargerClusters) {
  for (int seed = 0; seed < 600; ++seed) {
    Draw draw(seed);
    const ChainShape shape = random_shape(draw, 3000, 900);
    Plan plan = random_plan(draw, shape);
    plan.cluster_size = draw.one_of({4, 8});
    for (StagePlan& stage : plan.stages)
      stage.band_tiles = round_up(stage.band_tiles, plan.cluster_size);
    const Schedule schedule = make_schedule(shape, plan);
    ASSERT_EQ(check_tasks(shape, schedule, list_tasks(schedule)).value_or(""), "")
        << describe_case(shape, plan);
  }
}

/// Three token tiles by five and three column tiles, so that both stages have spare blocks.
class Corrupted : public testing::Test {
 protected:
  void SetUp() override { ASSERT_FALSE(check_tasks(shape, schedule, tasks)); }

  void expect_complaint(std::string_view words) const {
    const std::string complaint = check_tasks(shape, schedule, tasks).value_or("no complaint");
    EXPECT_NE(complaint.find(words), std::string::npos) << complaint;
  }

  void expect_complaint_of_new_tasks(std::string_view words) {
    tasks = list_tasks(schedule);
    expect_complaint(words);
  }

  void swap_tickets(std::ptrdiff_t a, std::ptrdiff_t b) {
    std::swap_ranges(&tasks[2 * a], &tasks[2 * a + 2], &tasks[2 * b]);
  }

  ChainShape shape = mlp_shape(300, 140, 200, Activation::kSilu, true);
  Plan plan{2,
            2,
            {StagePlan{.tile_width = 96, .splits = 2},
             StagePlan{.tile_width = 48, .splits = 3, .pairing = Pairing::kSharedTokens}}};
  Schedule schedule = make_schedule(shape, plan);
  StageSchedule& up = schedule.stages[0];
  StageSchedule& down = schedule.stages[1];
  std::vector<Task> tasks = list_tasks(schedule);
};

TEST_F(Corrupted, Plan) {
  plan.stages[1].splits = 5;
  EXPECT_EQ(check_plan(plan, shape), find_flaw(plan, shape).value());
}

TEST_F(Corrupted, ByOneTicketTooFew) {
  --schedule.ticket_count;
  expect_complaint_of_new_tasks("layer 1 lacks a task");
}

TEST_F(Corrupted, ByOneTicketTooMany) {
  ++schedule.ticket_count;
  expect_complaint_of_new_tasks("is out of range");
}

TEST_F(Corrupted, ByARepeatedTile) {
  tasks[2] = tasks[0];
  expect_complaint("repeats another task");
}

TEST_F(Corrupted, ByALostToken) {
  --schedule.tokens;
  expect_complaint_of_new_tasks("wrong extent");
}

TEST_F(Corrupted, ByALostKBlock) {
  --up.k_blocks;
  expect_complaint_of_new_tasks("skips or repeats a K block");
}

TEST_F(Corrupted, ByPiecesThatOverlap) {
  ++tasks[0].k_end;
  expect_complaint("skips or repeats a K block");
}

TEST_F(Corrupted, ByASecondFinisher) {
  tasks[0].is_finisher = true;
  expect_complaint("wrong role");
}

TEST_F(Corrupted, ByASpareBlockWithAnotherKRange) {
  ++std::ranges::find(tasks, false, &Task::has_tile)->k_end;
  expect_complaint("out of step");
}

TEST_F(Corrupted, ByPartnersWithDifferentWeights) {
  std::swap(tasks[1], tasks[3]);
  expect_complaint("on the weights");
}

TEST_F(Corrupted, ByOneSidedSharing) {
  tasks.back().token_sharers = 0;
  expect_complaint("on the tokens");
}

TEST_F(Corrupted, ByTooFewFlags) {
  --schedule.flag_count;
  expect_complaint("flag out of range");
}

TEST_F(Corrupted, ByAnUnusedFlag) {
  ++schedule.flag_count;
  expect_complaint("no publisher");
}

TEST_F(Corrupted, ByASharedFlag) {
  --up.first_tile_flag;
  expect_complaint("another task's flag");
}

TEST_F(Corrupted, ByTooFewPartialFloats) {
  --schedule.partial_floats;
  expect_complaint("sums out of range");
}

TEST_F(Corrupted, ByPartialAreasThatOverlap) {
  --down.first_partial_float;
  expect_complaint("over another task's");
}

TEST_F(Corrupted, ByTooFewPartialRows) {
  schedule.partial_rows -= kWarpRows;
  expect_complaint("too little room");
}

TEST_F(Corrupted, ByWaitsForTooFewTiles) {
  up.tile_columns = {kBlockK};
  expect_complaint("more or less than it reads");
}

TEST_F(Corrupted, ByMiscountedReadyBlocks) {
  // The same tiles under every K block, but the fifth tile would seem to start a block early.
  up.tile_columns.value = 47;
  expect_complaint("miscounts the K blocks");
}

TEST_F(Corrupted, ByAReaderBeforeItsInput) {
  swap_tickets(up.split_tickets.value, down.first_ticket);
  expect_complaint("not lower");
}

TEST_F(Corrupted, ByAFinisherBeforeItsPiece) {
  swap_tickets(0, up.split_tickets.value);
  expect_complaint("not lower");
}

}  // namespace
}  // namespace tilepipe
