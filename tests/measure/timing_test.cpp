#include "measure/timing.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <thread>

namespace tilepipe {
namespace {

using testing::ElementsAre;

TEST(Compare, TakesTurnsWithARotatingStart) {
  std::string order;
  const auto named = [&order](char letter) -> Recording {
    return [&order, letter](double duration_us) { return order += letter, duration_us; };
  };
  const std::vector recordings{named('a'), named('b'), named('c')};
  EXPECT_THAT(compare(recordings, {.rounds = 3, .round_us = 7}), ElementsAre(7, 7, 7));
  EXPECT_EQ(order, "abcbcacab");
}

TEST(Compare, ReportsTheMedianOfAtLeastThreeRounds) {
  const std::vector<double> samples{900, 1, 5, 6};
  std::size_t taken = 0;
  const std::vector<Recording> recordings{[&](double) { return samples.at(taken++); }};
  EXPECT_THAT(compare(recordings, {.rounds = 4}), ElementsAre(5.5));
  taken = 0;
  EXPECT_THAT(compare(recordings, {.rounds = 100, .limit_s = -1}), ElementsAre(5));
}

TEST(Timer, OnTheCpuRotatesWeightSetsAndTimesOneCall) {
  std::vector<int> sets;
  const auto start = std::chrono::steady_clock::now();
  const double call_us = time_us(Device::cpu(), 3,
                                 [&](CUstream_st* /*stream*/, int set) {
                                   sets.push_back(set);
                                   std::this_thread::sleep_for(std::chrono::milliseconds(2));
                                 },
                                 {.rounds = 1, .round_us = 0});
  const std::chrono::duration<double, std::micro> total = std::chrono::steady_clock::now() - start;
  EXPECT_THAT(sets, ElementsAre(0, 1, 2, 0, 1, 2));
  EXPECT_GE(call_us, 2000);
  EXPECT_LT(call_us, total.count() / 3);
}

}  // namespace
}  // namespace tilepipe
