// The signal layer and the CPU back end under ThreadSanitizer, which fails a test that has a race.
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <thread>
#include <vector>

#include "backend/cpu/backend.hpp"
#include "core/number_format.hpp"
#include "program/decode_stages.hpp"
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

TEST(Signals, AGapBetweenTwoLooksCountsForLittle) {
  constexpr std::uint64_t kTimeoutNs = 1'000'000;
  WaitClock clock;
  int looks = 0;
  do {
    std::this_thread::sleep_for(std::chrono::nanoseconds(2 * kTimeoutNs));
    ++looks;
  } while (!clock.has_expired(kTimeoutNs));
  EXPECT_GT(looks, 16);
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
    std::uint32_t alarm = 0;
    MissedDeadline record{};
    record.alarm = &alarm;
    cpu::launch({{{.options = options}, probe, threads, std::nullopt, &record},
                 bound,
                 make_schedule(bound.shape, plan)});
    EXPECT_EQ(take_report(record).has_value(), probe.dropped_ticket >= 0);
    return values;
  }

  /// The same as the block of a layer on the decode kernel's schedule, with a norm of each kind.
  [[nodiscard]] std::vector<std::uint16_t> decode(const Options& options, int threads,
                                                  const Probe& probe = {}) const {
    std::vector<std::uint16_t> values = x_;
    const Matrix view{values.data(), std::ssize(values) / kWidth, kWidth};
    const Layer layer{.weight = {weight_.data(), kWidth, kWidth}};
    const Norm norm{{weight_.data(), kWidth}};
    const LayerCall call{DType::kBFloat16,         view, view,         layer, std::nullopt, norm,
                         std::array{layer, layer}, norm, std::nullopt, {},    view};
    const StagePlan narrow{.tile_width = 24};
    const Plan plan{2, 3, {narrow, narrow, narrow}, 0, true};

    std::vector<std::byte> workspace(1 << 16);
    Arena arena(workspace.data());
    const std::vector<DecodeStage> stages = decode_stages(call, plan, arena).stages;
    std::uint32_t alarm = 0;
    MissedDeadline record{};
    record.alarm = &alarm;
    cpu::launch_decode({{{.options = options}, probe, threads, std::nullopt, &record},
                        "test",
                        call.dtype,
                        stages,
                        make_schedule(stages, 0, plan)});
    EXPECT_EQ(take_report(record), std::nullopt);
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

TEST(CpuBackEnd, EverySchedulerGivesADecodeLaunchTheBitsOfOneThread) {
  const SmallChain chain(5);
  const std::vector<std::uint16_t> serial = chain.decode({}, 1);
  for (const auto scheduler :
       {Scheduler::kAuto, Scheduler::kDynamic, Scheduler::kStatic, Scheduler::kSingleTile}) {
    EXPECT_EQ(chain.decode({.scheduler = scheduler}, 5), serial);
  }
}

TEST(CpuBackEnd, CallersMayOverlapWhileOneMissesItsDeadline) {
  const SmallChain chain(3);
  const std::vector<std::uint16_t> serial = chain.run({}, 1, 1);
  const std::jthread healthy([&] {
    for (int call = 0; call < 10; ++call) EXPECT_EQ(chain.run({}, 1, 3), serial);
  });
  EXPECT_NE(chain.run({.timeout_s = 0.01}, 1, 4, {.dropped_ticket = 0}), serial);
  EXPECT_EQ(chain.run({}, 1, 4), serial);
}

TEST(CpuBackEndDeathTest, WithoutTheWaitsTheSanitizerFindsARace) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Probe no_waits{.delayed_stage = 0, .delay_ns = 50'000'000, .skip_waits = true};
  EXPECT_DEATH((void)SmallChain(3).run({.scheduler = Scheduler::kStatic}, 1, 4, no_waits),
               "data race");
  EXPECT_DEATH((void)SmallChain(3).decode({.scheduler = Scheduler::kStatic}, 4, no_waits),
               "data race");
}

}  // namespace
}  // namespace tilepipe
