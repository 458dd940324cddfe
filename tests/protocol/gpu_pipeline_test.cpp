// Pipelines of three stencil kernels, against the same sums on the host.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "backend/buffer.hpp"
#include "backend/cuda/streams.hpp"
#include "backend/gpus.hpp"
#include "gpu_kernels.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::protocol {
namespace {

using Words = std::vector<std::uint32_t>;

/// Several times what a GPU holds at once, so waiting blocks fill whatever they are given.
constexpr int kTiles = 700;
constexpr std::size_t kWords = std::size_t{kTiles} * kTileWords;

Words apply_stencil(const Words& input) {
  Words output(kWords);
  for (std::size_t i = 0; i < kWords; ++i) {
    output[i] = 5 * input[i] + 1 + (i >= kTileWords ? 3 * input[i - kTileWords] : 0) +
                (i + kTileWords < kWords ? 7 * input[i + kTileWords] : 0);
  }
  return output;
}

class GpuPipeline : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu::count() == 0 || gpu::properties(0).compute_capability != 90) {
      GTEST_SKIP() << "there is no Hopper GPU";
    }
    for (Buffer& buffer : buffers) buffer = Buffer(Device::cuda(), kWords * sizeof(std::uint32_t));
    for (int stage = 0; stage < 3; ++stage) {
      stencils[stage] = {static_cast<std::uint32_t*>(buffers[stage].data()),
                         static_cast<std::uint32_t*>(buffers[stage + 1].data()), kTiles};
    }
  }

  /// Launches read `stencils` afresh each time.
  PipelineSetup setup_on(const std::array<Processor, 3>& processors) {
    PipelineSetup setup{.traced = true, .timeout_s = 0.5};
    for (int stage = 0; stage < 3; ++stage) {
      const Stencil& stencil = stencils[stage];
      const auto access = [&stencil](int tile) {
        return TileAccess{{{stencil.input, {tile - 1, tile + 2}}},
                          {{stencil.output, {tile, tile + 1}}}};
      };
      setup.stages.push_back({"", processors[stage], kTiles, access,
                              [&stencil](const StageLaunch& at) { launch_stencil(stencil, at); }});
    }
    return setup;
  }

  PipelineSetup setup_on_three_partitions() {
    const std::vector<Partition> parts = partitions(3);
    return setup_on({parts[0], parts[1], parts[2]});
  }

  /// On fresh input and poisoned buffers.
  void expect_right(Pipeline& pipeline, const std::function<void()>& run) {
    Words values(kWords);
    std::ranges::generate(values, std::ref(random));
    for (Buffer& buffer : buffers) buffer.fill(0xFF);
    buffers[0].upload(values.data(), buffers[0].bytes());
    const Words expected = apply_stencil(apply_stencil(apply_stencil(values)));
    run();
    EXPECT_NO_THROW(pipeline.check());
    buffers[3].download(values.data(), buffers[3].bytes());
    EXPECT_EQ(std::ranges::mismatch(values, expected).in1 - values.begin(), kWords)
        << "that is the first wrong word";
  }

  void expect_right_in_launches_and_replays(Pipeline& pipeline) {
    // The capture comes first, so it cannot lean on anything that a launch sets up.
    const auto graph = capture(cudaStreamPerThread, [&] { pipeline.run(cudaStreamPerThread); });
    for (int round = 0; round < 2; ++round) {
      expect_right(pipeline, [&] { pipeline.run(); });
      expect_right(pipeline, [&] { cudaGraphLaunch(graph.get(), cudaStreamPerThread); });
    }
  }

  std::array<Buffer, 4> buffers;
  std::array<Stencil, 3> stencils{};
  std::mt19937 random{1};
};

/// How many of a stage's tiles were finished before the stage before it had ended.
std::ptrdiff_t early_tiles(const Pipeline& pipeline, int stage) {
  const std::uint64_t end_ns =
      std::ranges::max(pipeline.times(stage - 1), {}, &TileTimes::finished_ns).finished_ns;
  return std::ranges::count_if(pipeline.times(stage),
                               [&](const TileTimes& tile) { return tile.finished_ns < end_ns; });
}

TEST_F(GpuPipeline, StagesOnPartitionsOverlapWithAnyGrid) {
  Pipeline pipeline(setup_on_three_partitions());
  stencils[0].delay_ns = 200'000;
  for (const int blocks : {0, 1, 43, 1000}) {
    SCOPED_TRACE(testing::Message() << blocks << " persistent blocks");
    stencils[1].persistent_blocks = stencils[2].persistent_blocks = blocks;
    expect_right_in_launches_and_replays(pipeline);
    EXPECT_GT(early_tiles(pipeline, 1), 0);
    EXPECT_GT(early_tiles(pipeline, 2), 0);
  }
}

TEST_F(GpuPipeline, StagesThatShareSmsOrAreSerialFollowOneAnother) {
  const std::vector<Partition> halves = partitions(2);
  stencils[0].delay_ns = 50'000;
  PipelineSetup serial = setup_on_three_partitions();
  serial.pipelined = false;
  for (const PipelineSetup& setup :
       {serial, setup_on({Device::cuda(), Device::cuda(), Device::cuda()}),
        setup_on({halves[0], halves[0], Device::cuda()}),
        setup_on({halves[0], partitions(4)[1], halves[0]})}) {
    Pipeline pipeline(setup);
    expect_right_in_launches_and_replays(pipeline);
    EXPECT_EQ(early_tiles(pipeline, 1) + early_tiles(pipeline, 2), 0);
  }
}

TEST_F(GpuPipeline, RunsInARowSeeEachOthersOutput) {
  // Each run's output is the next one's input, so one stale tile in any of them spoils the end.
  constexpr int kRuns = 60;
  Words expected(kWords);
  std::ranges::generate(expected, std::ref(random));
  buffers[0].upload(expected.data(), buffers[0].bytes());
  Pipeline pipeline(setup_on_three_partitions());
  const auto step = [&] {
    pipeline.run(cudaStreamPerThread);
    EXPECT_EQ(cudaMemcpyAsync(buffers[0].data(), buffers[3].data(), buffers[0].bytes(),
                              cudaMemcpyDefault, cudaStreamPerThread),
              cudaSuccess);
  };
  const auto graph = capture(cudaStreamPerThread, step);
  for (int run = 0; run < kRuns; run += 2) {
    for (int stage = 0; stage < 3; ++stage) stencils[stage].delay_ns = run % 3 == stage ? 9000 : 0;
    step();
    ASSERT_EQ(cudaGraphLaunch(graph.get(), cudaStreamPerThread), cudaSuccess);
  }
  for (int pass = 0; pass < 3 * kRuns; ++pass) expected = apply_stencil(expected);
  EXPECT_NO_THROW(pipeline.check());
  Words values(kWords);
  buffers[0].download(values.data(), buffers[0].bytes());
  EXPECT_TRUE(values == expected);
}

TEST_F(GpuPipeline, ADroppedTileIsReportedAndTheNextRunIsRight) {
  Pipeline pipeline(setup_on_three_partitions());
  stencils[0].dropped_tile = 5;
  pipeline.run();
  EXPECT_THAT([&] { pipeline.check(); },
              testing::ThrowsMessage<TimeoutError>(testing::HasSubstr(
                  "stage 0 finished 699 of its 700 tiles; stage 1 finished 697 of its 700 tiles "
                  "and missed its deadline (tile 4 got 2 of its 3 input tiles)")));
  stencils[0].dropped_tile = -1;
  expect_right_in_launches_and_replays(pipeline);
}

TEST_F(GpuPipeline, TheNextRunThrowsWithoutACheck) {
  Pipeline pipeline(setup_on_three_partitions());
  stencils[0].dropped_tile = 5;
  pipeline.run();
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  stencils[0].dropped_tile = -1;
  EXPECT_THROW(pipeline.run(), TimeoutError);
  expect_right_in_launches_and_replays(pipeline);
}

TEST_F(GpuPipeline, ADroppedTileInAReplayIsACudaError) {
  const auto replay = [&] {
    Pipeline pipeline(setup_on_three_partitions());
    stencils[0].dropped_tile = 5;
    const auto graph = capture(cudaStreamPerThread, [&] { pipeline.run(cudaStreamPerThread); });
    cudaGraphLaunch(graph.get(), cudaStreamPerThread);
    if (cudaDeviceSynchronize() == cudaSuccess) return;
    try {
      pipeline.check();
    } catch (const TimeoutError& error) {
      std::fputs(error.what(), stderr);
      std::_Exit(0);
    }
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(replay(), testing::ExitedWithCode(0), "stage 0 finished 699 of its 700 tiles");
}

TEST_F(GpuPipeline, ReplaysTakeTurnsAndOutliveTheirPipeline) {
  std::optional<Pipeline> pipeline(setup_on_three_partitions());
  stencils[0].delay_ns = 100'000;
  const auto record = [&] { pipeline->run(cudaStreamPerThread); };
  const std::array graphs{capture(cudaStreamPerThread, record),
                          capture(cudaStreamPerThread, record)};
  pipeline.reset();
  Pipeline newcomer(setup_on_three_partitions());  // It would get the memory that was freed.
  const std::array streams{gpu::make_stream(0), gpu::make_stream(0)};
  expect_right(newcomer, [&] {
    for (int turn = 0; turn < 20; ++turn)
      cudaGraphLaunch(graphs[turn % 2].get(), streams[turn % 2].get());
  });
  expect_right(newcomer, [&] { newcomer.run(); });
}

TEST_F(GpuPipeline, ALaunchThatThrowsLeavesThePipelineUsable) {
  Pipeline pipeline(setup_on_three_partitions());
  stencils[1].persistent_blocks = -1;
  EXPECT_THROW(pipeline.run(), std::runtime_error);
  EXPECT_THROW(pipeline.check(), TimeoutError);
  stencils[1].persistent_blocks = 0;
  expect_right_in_launches_and_replays(pipeline);
}

}  // namespace
}  // namespace tilepipe::protocol
