// The signal layer and the CPU back end under ThreadSanitizer, which fails a test that has a race.
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <thread>
#include <vector>

#include "core/number_format.hpp"
#include "cpu/backend.hpp"
#include "tilepipe/device/signal.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the sanitizer's hook.
extern "C" const char* __tsan_default_options() {
  return "halt_on_error=1";
}

namespace tilepipe {
namespace {

constexpr std::uint64_t kAmpleNs = 60'000'000'000;

TEST(Signals, HandOverPlainDataBothWaysAcrossTheWrap) {
  constexpr std::uint32_t kFirst = 0xFFFFFF00;
  std::uint32_t filled = kFirst - 1;
  std::uint32_t emptied = kFirst - 1;
  std::uint32_t abandoned = kFirst - 2;
  std::uint32_t payload = 0;
  const std::jthread producer([&] {
    for (std::uint32_t epoch = kFirst; epoch != 256; ++epoch) {
      ASSERT_EQ(await({kAmpleNs, &abandoned, epoch - 1}, emptied), WaitResult::kReady);
      payload = ~epoch;
      publish(filled, epoch);
    }
  });
  for (std::uint32_t epoch = kFirst; epoch != 256; ++epoch) {
    ASSERT_EQ(await({kAmpleNs, &abandoned, epoch}, filled), WaitResult::kReady);
    ASSERT_EQ(payload, ~epoch);
    publish(emptied, epoch);
  }
}

TEST(Signals, OneMissedDeadlineEndsTheOtherWaits) {
  std::uint32_t never = 0;
  std::uint32_t abandoned = 0;
  const std::jthread patient([&] {
    EXPECT_EQ(await({kAmpleNs, &abandoned, 1}, never), WaitResult::kAbandoned);
  });
  EXPECT_EQ(await({1'000'000, &abandoned, 1}, never), WaitResult::kTimedOut);
}

/// Three layers of 128 x 128, cut into many small tasks, that read x and write over it.
class SmallChain {
 public:
  explicit SmallChain(std::int64_t tokens) : x_(tokens * kWidth), weight_(kWidth * kWidth) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 0.1F);
    for (auto& value : x_) value = from_float(DType::kBFloat16, normal(random));
    for (auto& value : weight_) value = from_float(DType::kBFloat16, normal(random));
  }

  [[nodiscard]] std::vector<std::uint16_t> run(const Options& options, int cluster_size,
                                               int threads, const Probe& probe = {}) const {
    std::vector<std::uint16_t> values = x_;
    const Matrix view{values.data(), std::ssize(values) / kWidth, kWidth};
    const Layer layer{.weight = {weight_.data(), kWidth, kWidth}};
    const Chain chain{"test", DType::kBFloat16, view, {layer, layer, layer}, 3, view, view};
    const StagePlan split{.tile_width = 64, .splits = 2};
    const Plan plan{cluster_size, 3, {split, StagePlan{.tile_width = 48}, split}};

    Arena counter;
    bind_workspace(chain, counter);
    std::vector<std::byte> workspace(counter.bytes_needed());
    Arena arena(workspace.data());
    const BoundChain bound = bind_workspace(chain, arena);
    cpu::launch({bound,
                 make_schedule(bound.shape, plan),
                 {.options = options},
                 probe,
                 threads,
                 std::nullopt});
    return values;
  }

 private:
  static constexpr std::int64_t kWidth = 128;
  std::vector<std::uint16_t> x_;
  std::vector<std::uint16_t> weight_;
};

TEST(CpuBackEnd, EverySchedulerGivesTheBitsOfOneThread) {
  for (const std::int64_t tokens : {3, 130}) {
    const SmallChain chain(tokens);
    const std::vector<std::uint16_t> serial = chain.run({}, 1, 1);
    for (const auto scheduler : {Scheduler::kDynamic, Scheduler::kStatic, Scheduler::kSingleTile}) {
      for (const int cluster_size : {1, 2}) {
        EXPECT_EQ(chain.run({.scheduler = scheduler}, cluster_size, 5), serial);
      }
    }
  }
}

TEST(CpuBackEnd, CallersMayOverlapWhileOneMissesItsDeadline) {
  const SmallChain chain(3);
  const std::vector<std::uint16_t> serial = chain.run({}, 1, 1);
  const std::jthread healthy([&] {
    for (int call = 0; call < 10; ++call) EXPECT_EQ(chain.run({}, 1, 3), serial);
  });
  EXPECT_NE(chain.run({.timeout_s = 0.01}, 1, 4, {.dropped_ticket = 0}), serial);
  EXPECT_TRUE(cpu::take_missed_deadline());
  EXPECT_EQ(chain.run({}, 1, 4), serial);
}

TEST(CpuBackEndDeathTest, WithoutTheWaitsTheSanitizerFindsARace) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Probe no_waits{.delayed_stage = 0, .delay_ns = 50'000'000, .skip_waits = true};
  EXPECT_DEATH((void)SmallChain(3).run({.scheduler = Scheduler::kStatic}, 1, 4, no_waits),
               "data race");
}

}  // namespace
}  // namespace tilepipe
