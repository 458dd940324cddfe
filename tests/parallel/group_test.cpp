// Groups whose ranks are threads. Each maps the others' memory anew, as a process would.
#include <gmock/gmock.h>

#include <algorithm>
#include <barrier>
#include <cmath>
#include <future>

#include "plan/exchange.hpp"
#include "subject.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

/// Runs `work` on each rank, and gives what each threw.
std::vector<std::string> on_ranks(int size, const std::function<void(const Group&)>& work) {
  std::barrier barrier(size);
  std::vector<std::span<const std::byte>> posted(size);
  const auto run_one = [&](int rank) -> std::string {
    const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      posted[rank] = mine;
      barrier.arrive_and_wait();
      auto next = all.begin();
      for (const auto& each : posted) next = std::ranges::copy(each, next).out;
      barrier.arrive_and_wait();
    };
    try {
      work({rank, size, Device::cpu(), all_gather});
    } catch (const std::exception& error) {
      return error.what();
    }
    return {};
  };
  std::vector<std::future<std::string>> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, run_one, rank));
  }
  std::vector<std::string> errors;
  for (auto& rank : ranks) errors.push_back(rank.get());
  return errors;
}

void wait_for_ranks(const Group& group) {
  group.all_gather({}, {});
}

bool is_all_nan(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

TEST(Groups, EveryStrategyMatchesTheReferenceOnEveryRank) {
  const auto errors = on_ranks(4, [](const Group& group) {
    for (const BlockSpec& spec : {uneven_mlp(9), chain_of(3, 130)}) {
      Subject subject(spec);
      for (const Strategy strategy : kStrategies) {
        SCOPED_TRACE(name(strategy));
        const ParallelBlock block = subject.build({.group = group, .strategy = strategy});
        EXPECT_EQ(block.fallback_reason(), "");
        EXPECT_LT(subject.error(block, spec.shape.tokens, {.micro_batches = 2}), 1);
        block(subject.call(0));
        EXPECT_LT(subject.error(block, 3, {.slowed_device = 1, .delay_ns = 1'000'000}), 1);
      }
    }
  });
  EXPECT_THAT(errors, testing::Each(""));
}

TEST(Groups, RanksMakeOneChoiceAndCanShareIt) {
  std::array<Strategy, 2> chosen{};
  const auto errors = on_ranks(2, [&](const Group& group) {
    Subject subject(uneven_mlp(9));
    const ParallelBlock first = subject.build({.group = group});
    chosen[group.rank] = first.choices().front().strategy;
    EXPECT_LT(subject.error(subject.build({.group = group, .share_with = &first}), 9), 1);
  });
  EXPECT_THAT(errors, testing::Each(""));
  EXPECT_EQ(chosen[0], chosen[1]);
}

TEST(Groups, AnAbsentRankLosesTheGroupForGoodEvenIfItComesLate) {
  for (const Strategy strategy : {Strategy::kTensor, Strategy::kTensorPipelined}) {
    const auto errors = on_ranks(2, [&](const Group& group) {
      const Subject subject(uneven_mlp(9));
      const ParallelBlock block =
          subject.build({.group = group,
                         .strategy = strategy,
                         .options = {.timeout_s = 0.1, .on_timeout = OnTimeout::kNan}});
      if (group.rank == 1) wait_for_ranks(group);
      for (int call = 0; call < 2; ++call) {
        std::fill_n(static_cast<std::uint16_t*>(subject.call(9).out.data), 9 * 136, 0);
        block(subject.call(9));
        EXPECT_TRUE(is_all_nan(subject.output(9)));
        EXPECT_THAT(missed_deadline_text(),
                    testing::HasSubstr("rank 0 missed its deadline waiting for rank 1"));
      }
      if (group.rank == 0) wait_for_ranks(group);
    });
    EXPECT_THAT(errors, testing::Each(""));
  }
}

TEST(Groups, UnequalTokenCountsAreAnError) {
  const auto errors = on_ranks(2, [](const Group& group) {
    const Subject subject(uneven_mlp(9));
    subject.build({.group = group, .strategy = Strategy::kPipeline})(subject.call(8 + group.rank));
  });
  EXPECT_THAT(errors, testing::Each(testing::HasSubstr("different token count")));
  EXPECT_EQ(missed_deadline_text(), "");
}

TEST(Groups, OneRanksFailureToBuildIsEveryRanks) {
  auto errors = on_ranks(3, [](const Group& group) {
    static_cast<void>(Subject(uneven_mlp(group.rank == 2 ? 8 : 9)).build({.group = group}));
  });
  EXPECT_THAT(errors, testing::Each(testing::HasSubstr("all must agree")));
  errors = on_ranks(3, [](const Group& group) {
    const Options options{.max_sms = group.rank == 1 ? 0 : 1};
    static_cast<void>(Subject(uneven_mlp(9)).build({.group = group, .options = options}));
  });
  EXPECT_THAT(errors, testing::Each(testing::HasSubstr("max_sms is 0")));
}

TEST(Epochs, AnOldFlagIsFreshenedAndAPublishedOneIsKept) {
  constexpr std::uint32_t kEpoch = 0x80000000;
  DeviceSignals signals{};
  signals.header.epoch = kEpoch;
  std::array<std::uint32_t, 2> flags{7, kEpoch + 2};
  for (int call = 0; call < 2; ++call) advance_epoch({&signals, flags.data(), 2});
  EXPECT_EQ(signals.header.epoch, kEpoch + 2);
  EXPECT_NE(signals.header.abandoned, signals.header.epoch);
  EXPECT_THAT(flags, testing::ElementsAre(kEpoch, kEpoch + 2));
}

}  // namespace
}  // namespace tilepipe
