// The scoreboard and the work queue under ThreadSanitizer, which fails a test that has a race. The
// tiles pass plain data, so only the protocol orders it. A pipeline's epoch and counters wrap
// around in its third run, and the ring does in most runs, since no tile count here is a power of
// two.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <numeric>

#include "host_stages.hpp"
#include "tilepipe/errors.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the sanitizer's hook.
extern "C" const char* __tsan_default_options() {
  return "halt_on_error=1";
}

namespace tilepipe::protocol {
namespace {

using Values = std::vector<std::uint32_t>;

constexpr int kTiles = 45;

/// Three tiles in a row read the same five, so they share an entry, and a tile feeds up to two.
IndexRange window_of(int tile) {
  return {std::max(tile / 3 * 3 - 1, 0), std::min(tile / 3 * 3 + 4, kTiles)};
}

std::uint32_t window_sum(const Values& values, int tile) {
  const auto [begin, end] = window_of(tile);
  return std::accumulate(values.begin() + begin, values.begin() + end, 1U * tile);
}

/// Three stages of window sums.
class WindowChain {
 public:
  explicit WindowChain(int threads) {
    for (int stage = 0; stage < 3; ++stage) {
      const auto access = [=, this](int tile) {
        return TileAccess{{{&values_[stage], window_of(tile)}},
                          {{&values_[stage + 1], {tile, tile + 1}}}};
      };
      const auto work = [=, this](int tile) {
        values_[stage + 1][tile] += window_sum(values_[stage], tile);  // Twice would show.
        if (tile % 4 == stage) std::this_thread::yield();
      };
      setup.stages.push_back(
          {.tile_count = kTiles, .access = access, .launch = on_threads(threads, work)});
    }
  }

  /// Runs on fresh input.
  bool is_right(Pipeline& pipeline) {
    for (Values& values : values_) values.assign(kTiles, 0);
    for (std::uint32_t& value : values_[0]) value = random_ = random_ * 69069 + 1;
    Values expected = values_[0];
    for (int stage = 0; stage < 3; ++stage) {
      const Values input = expected;
      for (int tile = 0; tile < kTiles; ++tile) expected[tile] = window_sum(input, tile);
    }
    pipeline.run();
    return values_[3] == expected;
  }

  PipelineSetup setup{.traced = true};

 private:
  std::vector<Values> values_{4};
  std::uint32_t random_ = 1;
};

TEST(WorkQueue, AnyNumberOfConsumersGetEachTileOnceInEveryRun) {
  for (const int threads : {1, 2, 3, 8, kTiles + 2}) {
    WindowChain chain(threads);
    Pipeline pipeline(chain.setup);
    for (int run = 0; run < (threads > kTiles ? 4 : 8); ++run) {
      ASSERT_TRUE(chain.is_right(pipeline)) << threads << " threads, run " << run;
    }
    pipeline.check();
  }
}

TEST(WorkQueue, RunsAfterAMissedDeadlineAreRight) {
  // The bad run comes before the wrap, at it and after it.
  for (int bad_run = 0; bad_run < 5; ++bad_run) {
    WindowChain chain(3);
    int run = 0;
    const auto healthy = chain.setup.stages[0].launch;
    chain.setup.stages[0].launch = [&](const StageLaunch& at) {
      if (run == bad_run) take_tile(at.handle);  // Nobody finishes this one.
      healthy(at);
    };
    const auto hurry = [&](PipelineStage& stage) {
      stage.launch = [&, launch = stage.launch](StageLaunch at) {
        if (run == bad_run) at.handle.timeout_ns = 20'000'000;
        launch(at);
      };
    };
    std::ranges::for_each(chain.setup.stages, hurry);
    chain.setup.on_timeout = OnTimeout::kNan;
    Pipeline pipeline(chain.setup);
    for (; run < bad_run + 4; ++run) ASSERT_EQ(chain.is_right(pipeline), run != bad_run) << run;
    EXPECT_THROW(pipeline.check(), TimeoutError);
  }
}

struct RelaxedArrival : ProtocolOrdering {
  static std::uint32_t arrive(std::uint32_t& counter) { return add(counter, 1); }
};

struct RelaxedPost : ProtocolOrdering {
  static void post(std::uint64_t& slot, std::uint64_t value) {
    std::atomic_ref(slot).store(value, std::memory_order_relaxed);
  }
};

struct RelaxedPoll : ProtocolOrdering {
  static std::uint64_t poll(std::uint64_t& slot) {
    return std::atomic_ref(slot).load(std::memory_order_relaxed);
  }
};

/// Two threads each write a value, and a third adds them. All three exist before any takes a tile,
/// and until all are done, so that nothing but the protocol orders them.
template <typename Ordering>
std::uint64_t add_two_values() {
  std::vector<std::uint64_t> values(3);
  std::atomic<int> arrived = 0;
  const auto meet = [&](int count) {
    arrived.fetch_add(1, std::memory_order_relaxed);
    while (arrived.load(std::memory_order_relaxed) < count) std::this_thread::yield();
  };
  const auto launch = [&](int threads, const std::function<void(int)>& work) {
    return [&meet, threads, work](const StageLaunch& at) {
      std::vector<std::jthread> workers;
      for (int thread = 0; thread < threads; ++thread) {
        workers.emplace_back([&] {
          meet(3);
          const int tile = take_tile<Ordering>(at.handle);
          work(tile);
          finish_tile<Ordering>(at.handle, tile);
          meet(6);
        });
      }
    };
  };
  const auto write = [&](int tile) { values[tile] = tile + 1; };
  const auto add = [&](int) { values[2] = values[0] + values[1]; };
  Pipeline({.stages = {{.tile_count = 2, .launch = launch(2, write)},
                       {.tile_count = 1, .launch = launch(1, add)}},
            .edges = {{0, 0, 1, 0}, {0, 1, 1, 0}}})
      .run();
  return values[2];
}

TEST(WorkQueueDeathTest, TheSanitizerFindsARaceIfAnyStepIsRelaxed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EQ(add_two_values<ProtocolOrdering>(), 3);
  EXPECT_DEATH(add_two_values<RelaxedArrival>(), "data race");
  EXPECT_DEATH(add_two_values<RelaxedPost>(), "data race");
  EXPECT_DEATH(add_two_values<RelaxedPoll>(), "data race");
}

}  // namespace
}  // namespace tilepipe::protocol
