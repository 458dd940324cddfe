// The tuner's search, on recordings that only pretend to run.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cmath>
#include <memory>
#include <random>
#include <thread>

#include "measure/tuner.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr double kAmpleS = 100;

/// Plans that carry their number as their width.
Plan plan(int number) {
  return {1, 1, {StagePlan{.tile_width = number}}};
}

SearchSpace candidates(int plans, bool cublaslt = false) {
  SearchSpace result{.cublaslt = cublaslt, .layer_count = 2};
  for (int number = 0; number < plans; ++number) result.plans.push_back(plan(number));
  return result;
}

using PlanTime = std::function<double(int number)>;

/// cuBLASLt takes `best_cublaslt_us` with its candidates 5 and 2, and more with any others.
Prepare pretend(const PlanTime& plan_us, double best_cublaslt_us = 0) {
  return [=](const Tuned& candidate) -> Recording {
    if (const auto* choice = std::get_if<gpu::CublasLtChoice>(&candidate)) {
      const int excess = std::abs((*choice)[0] - 5) + std::abs((*choice)[1] - 2);
      return [=](double /*duration_us*/) { return best_cublaslt_us + excess; };
    }
    const int number = std::get<Plan>(candidate).stages[0].tile_width;
    return [=](double /*duration_us*/) { return plan_us(number); };
  };
}

TEST(Search, FindsTheFastestPlanWhereverItStands) {
  for (const int count : {2, 3, 5, 64}) {
    for (int best = 1; best < count; ++best) {
      const Outcome outcome = find_winner(
          candidates(count), pretend([=](int n) { return n == best ? 90 : 100 + n; }), kAmpleS);
      ASSERT_EQ(outcome.winner, Tuned(plan(best)));
      ASSERT_EQ(outcome.winner_us, 90);
      ASSERT_EQ(outcome.plan_us, 90);
      ASSERT_EQ(outcome.untuned_us, 100);
      ASSERT_EQ(outcome.tried, count);
      ASSERT_FALSE(outcome.cublaslt_us);
    }
  }
}

TEST(Search, SeesThroughNoiseAsLargeAsTheGaps) {
  std::mt19937 random(1);
  const auto noisy = [&](int n) {
    return (100 + 2 * std::abs(n - 40)) * std::normal_distribution(1.0, 0.02)(random);
  };
  int hits = 0;
  for (int attempt = 0; attempt < 100; ++attempt) {
    hits += find_winner(candidates(64), pretend(noisy), kAmpleS).winner == Tuned(plan(40));
  }
  EXPECT_GE(hits, 70);
}

TEST(Search, WhereCublasLtIsUntunedAPlanMustBeRightAndFaster) {
  SearchSpace field = candidates(4, /*cublaslt=*/true);
  field.kernel = Kernel::kPortable;
  field.starts_from_cublaslt = true;
  const auto winner_at = [&](double plan_us) {
    return find_winner(field, pretend([=](int n) { return plan_us + n; }, 100), kAmpleS).winner;
  };
  EXPECT_EQ(winner_at(90), Tuned(plan(0)));
  EXPECT_EQ(winner_at(103), Tuned(gpu::CublasLtChoice{5, 2}));

  const Prepare with_wrong_plans = [](const Tuned& candidate) {
    if (std::holds_alternative<Plan>(candidate)) throw DeviceError("it is wrong");
    return pretend({}, 100)(candidate);
  };
  const Outcome outcome = find_winner(field, with_wrong_plans, kAmpleS);
  EXPECT_EQ(outcome.winner, Tuned(gpu::CublasLtChoice{5, 2}));
  EXPECT_EQ(outcome.untuned_us, 107);
  EXPECT_FALSE(outcome.plan_us);
  EXPECT_THAT(outcome.rejected,
              testing::AllOf(testing::SizeIs(4), testing::Each(HasSubstr("portable"))));
}

TEST(Search, LooksOnceAtTheSlowerHalf) {
  std::vector<int> looks(64);
  find_winner(candidates(64), pretend([&](int n) { return ++looks[n], 200 - n; }), kAmpleS);
  EXPECT_THAT(std::span(looks).subspan(1, 31), testing::Each(1));
  EXPECT_GT(looks[62], 5);
}

TEST(Search, AChallengerThatWasOnlyLuckyLosesTheFinalRace) {
  int looks = 0;
  const auto lucky_at_first = [&](int n) { return n == 0 ? 100 : looks++ == 0 ? 50 : 110; };
  const Outcome outcome = find_winner(candidates(2), pretend(lucky_at_first), kAmpleS);
  EXPECT_EQ(outcome.winner, Tuned(plan(0)));
  EXPECT_EQ(outcome.winner_us, 100);
}

TEST(Search, TheUntunedPlanStaysUnlessClearlyBeaten) {
  const auto slightly_faster = [](int n) { return n == 0 ? 100 : 99.5; };
  const Outcome outcome = find_winner(candidates(8, true), pretend(slightly_faster, 99.4), kAmpleS);
  EXPECT_EQ(outcome.winner, Tuned(plan(0)));
  EXPECT_EQ(outcome.plan_us, 99.5);
  EXPECT_EQ(outcome.cublaslt_us, 99.4);
}

TEST(Search, CublasLtWinsOnlyWhereItIsFastest) {
  const auto plan_us = [](int n) { return 100 - n; };
  const Outcome won = find_winner(candidates(8, true), pretend(plan_us, 92), kAmpleS);
  EXPECT_EQ(won.winner, Tuned(gpu::CublasLtChoice{5, 2}));
  EXPECT_EQ(backend_of(won.winner), "cublaslt");
  EXPECT_EQ(describe(won.winner, 2), "#5 | #2");
  EXPECT_EQ(won.plan_us, 93);

  const Outcome lost = find_winner(candidates(8, true), pretend(plan_us, 94), kAmpleS);
  EXPECT_EQ(lost.winner, Tuned(plan(7)));
  EXPECT_EQ(lost.cublaslt_us, 94);
}

TEST(Search, WithoutPlansItTunesCublasLt) {
  const Outcome outcome = find_winner(candidates(0, true), pretend({}, 50), kAmpleS);
  EXPECT_EQ(outcome.winner, Tuned(gpu::CublasLtChoice{5, 2}));
  EXPECT_EQ(outcome.untuned_us, 57);
  EXPECT_FALSE(outcome.plan_us);
}

TEST(Search, RejectedCandidatesAreReportedAndNeverWin) {
  const auto prepare = [](const Tuned& candidate) {
    if (candidate == Tuned(plan(7))) throw DeviceError("wrong result");
    if (!std::holds_alternative<Plan>(candidate)) throw DeviceError("not installed");
    return pretend([](int n) { return 100 - n; })(candidate);
  };
  const Outcome outcome = find_winner(candidates(8, true), prepare, kAmpleS);
  EXPECT_EQ(outcome.winner, Tuned(plan(6)));
  EXPECT_FALSE(outcome.cublaslt_us);
  EXPECT_THAT(outcome.rejected,
              ElementsAre(HasSubstr("wrong result"), "cublaslt #0 | #0: not installed"));
}

TEST(Search, AFailingUntunedPlanIsAnError) {
  const auto prepare = [](const Tuned&) -> Recording { throw DeviceError("wrong result"); };
  EXPECT_THAT([&] { find_winner(candidates(8), prepare, kAmpleS); },
              testing::ThrowsMessage<DeviceError>(HasSubstr("wrong result")));
}

TEST(Search, StopsTryingWhenTheBudgetIsSpent) {
  const auto slow = [](int n) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return 100 + n;
  };
  const Outcome outcome = find_winner(candidates(1000), pretend(slow), 0.4);
  EXPECT_LE(outcome.tried, 11);  // A quarter of the budget is for first looks at plans.
  EXPECT_EQ(outcome.winner, Tuned(plan(0)));
}

}  // namespace
}  // namespace tilepipe
