// How a pipeline is built, what it refuses and what it reports, on the CPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <ctime>
#include <random>

#include "host_stages.hpp"
#include "protocol/dependencies.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::protocol {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StrEq;
using testing::ThrowsMessage;

const std::array<char, 2> kBuffers{};

PipelineStage idle_stage(const char* name, int tiles,
                         const std::function<TileAccess(int)>& access = {}) {
  return {name, Device::cpu(), tiles, access, on_threads(1, [](int) {})};
}

/// Tile i of "second" waits for tile i of "first".
PipelineSetup two_stages() {
  const auto cell = [](int tile) { return BufferRegion{&kBuffers[0], {tile, tile + 1}}; };
  return {{idle_stage("first", 3, [=](int tile) { return TileAccess{.writes = {cell(tile)}}; }),
           idle_stage("second", 3, [=](int tile) { return TileAccess{.reads = {cell(tile)}}; })}};
}

TEST(Dependencies, MatchAComparisonOfEveryPair) {
  std::mt19937 random(1);
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const auto meet = [](IndexRange one, IndexRange other) {
    return std::max(one.begin, other.begin) < std::min(one.end, other.end);
  };
  for (int trial = 0; trial < 50; ++trial) {
    // Uneven bricks with gaps, around the origin.
    std::vector<BufferRegion> writes;
    for (int row = -20, next_row = 0; row < 20; row = next_row + pick(0, 1)) {
      next_row = row + pick(1, 9);
      for (int column = -20, next = 0; column < 20; column = next + pick(0, 1)) {
        next = column + pick(0, 2 + trial);
        writes.push_back({&kBuffers[0], {row, next_row}, {column, next}});
      }
    }
    std::vector<BufferRegion> reads(40);
    for (BufferRegion& read : reads) {
      const int row = pick(-30, 30);
      const int column = pick(-30, 30);
      read = {&kBuffers[pick(0, 9) / 9], {row, row + pick(0, 20)}, {column, column + pick(0, 20)}};
    }
    const Dependencies found = find_dependencies(
        {{idle_stage("", 40, [&](int tile) { return TileAccess{.reads = {reads[tile]}}; }),
          idle_stage("", std::ssize(writes),
                     [&](int tile) { return TileAccess{.writes = {writes[tile]}}; })}});
    std::vector<std::vector<TileId>> inputs(reads.size());
    for (const TileGroup& group : found.stages[0].groups) {
      for (const int tile : group.tiles) inputs[tile] = group.inputs;
    }
    for (int tile = 0; tile < std::ssize(reads); ++tile) {
      std::vector<TileId> expected;
      for (int writer = 0; writer < std::ssize(writes); ++writer) {
        if (reads[tile].buffer == writes[writer].buffer &&
            meet(reads[tile].rows, writes[writer].rows) &&
            meet(reads[tile].columns, writes[writer].columns)) {
          expected.push_back({1, writer});
        }
      }
      ASSERT_EQ(inputs[tile], expected) << "trial " << trial << ", tile " << tile;
      EXPECT_EQ(std::ranges::count(found.stages[0].free_tiles, tile), expected.empty());
    }
    EXPECT_THAT(found.launch_order, ElementsAre(1, 0));
  }
}

TEST(Dependencies, ALargeGemmGetsOneEntryForEachRowOfTilesQuickly) {
  // 262144 x 8192 in tiles of 128 x 256: comparing every pair would take 2^32 steps, twice.
  constexpr int kRowTiles = 2048;
  const auto rows = [](int tile) { return IndexRange{tile / 32 * 128, tile / 32 * 128 + 128}; };
  const auto write = [&](int tile) {
    return TileAccess{
        .writes = {{&kBuffers[0], rows(tile), {tile % 32 * 256, tile % 32 * 256 + 256}}}};
  };
  const auto read = [&](int tile) { return TileAccess{{{&kBuffers[0], rows(tile), {0, 8192}}}}; };
  const std::clock_t start = std::clock();
  const Dependencies found = find_dependencies(
      {{idle_stage("", kRowTiles * 32, write), idle_stage("", kRowTiles * 32, read)}});
  EXPECT_LT(std::clock() - start, 4 * CLOCKS_PER_SEC);
  ASSERT_EQ(found.stages[1].groups.size(), kRowTiles);
  for (const TileGroup& group : found.stages[1].groups) {
    ASSERT_EQ(group.inputs.size(), 32);
    ASSERT_EQ(group.tiles.size(), 32);
  }
}

void expect_refusal(const std::function<void(PipelineSetup&)>& spoil, const std::string& text) {
  PipelineSetup setup = two_stages();
  spoil(setup);
  EXPECT_THAT([&] { Pipeline{setup}; }, ThrowsMessage<InvalidArgument>(HasSubstr(text)));
}

TEST(Pipeline, RefusesCyclesAndIdsOutOfRange) {
  const auto expect_bad_edge = [](TileEdge edge, const std::string& text) {
    expect_refusal([&](PipelineSetup& setup) { setup.edges = {{0, 0, 1, 1}, edge}; }, text);
  };
  expect_bad_edge({1, 2, 0, 1},
                  "cycle: tile 1 of stage 0 (first) waits for tile 2 of stage 1 (second); tile 0 "
                  "of stage 1 (second) waits for tile 0 of stage 0 (first);");
  expect_bad_edge({1, 0, 1, 2}, "cycle: tile 2 of stage 1 (second) waits for tile 0 of stage 1");
  expect_bad_edge({0, 1, 0, 1}, "cycle");
  expect_bad_edge({0, 3, 1, 0}, "edge 1 names tile 3 of stage 0 (first), which has 3 tiles");
  expect_bad_edge({0, 0, 1, -1}, "edge 1 names tile -1 of stage 1");
  expect_bad_edge({0, 0, 2, 0}, "edge 1 names stage 2, but there are 2 stages");
  expect_bad_edge({-1, 0, 1, 0}, "edge 1 names stage -1");
}

TEST(Pipeline, RefusesOtherBadSetups) {
  const auto expect_bad_write = [](IndexRange rows, const std::string& text) {
    const auto access = [&](int) { return TileAccess{.writes = {{&kBuffers[0], rows}}}; };
    expect_refusal([&](PipelineSetup& setup) { setup.stages[1] = idle_stage("", 1, access); },
                   text);
  };
  expect_bad_write({2, 9}, "writes there too");
  expect_bad_write({9, 8}, "tile 0 of stage 1 names rows [9, 8)");
  expect_bad_write({9, INT64_MAX}, "2^61");
  expect_refusal([](PipelineSetup& setup) { setup.stages.clear(); }, "0 stages");
  expect_refusal([](PipelineSetup& setup) { setup.stages.resize(65); }, "65 stages");
  expect_refusal([](PipelineSetup& setup) { setup.timeout_s = 0; }, "timeout_s is 0");
  expect_refusal([](PipelineSetup& setup) { setup.stages[1].tile_count = -1; }, "-1 tiles");
  expect_refusal([](PipelineSetup& setup) { setup.stages[1].launch = {}; }, "no launch");
  expect_refusal([](PipelineSetup& setup) { setup.stages[1].processor = Device::cuda(); },
                 "is on the CPU");
  expect_refusal([](PipelineSetup& setup) { setup.stages[0].processor = Device::cuda(999); },
                 "GPU 999");
  EXPECT_THROW((void)Pipeline(two_stages()).times(0), InvalidArgument);
}

TEST(Pipeline, ATileStartsOnceItsOwnInputsAreFinished) {
  // A diamond, listed backwards, whose first stage goes on only after the last has done a tile.
  std::atomic<int> done = 0;
  const auto source = [&](int tile) {
    if (tile == 1) done.wait(0);
  };
  const auto sink = [&](int tile) {
    EXPECT_EQ(tile, done++);
    done.notify_all();
  };
  PipelineSetup setup{{{.tile_count = 2, .launch = on_threads(1, sink)},
                       idle_stage("left", 2),
                       idle_stage("right", 2),
                       {.tile_count = 2, .launch = on_threads(1, source)},
                       {.launch = [](const StageLaunch&) { FAIL() << "it has no tiles"; }}}};
  for (const int tile : {0, 1}) {
    for (const int side : {1, 2}) {
      setup.edges.insert(setup.edges.end(), {{3, tile, side, tile}, {side, tile, 0, tile}});
    }
  }
  Pipeline pipeline(setup);
  pipeline.run();
  pipeline.check();
  EXPECT_EQ(done, 2);
}

TEST(Pipeline, SerialStagesFollowOneAnotherAndTheTraceHasEveryTile) {
  PipelineSetup setup = two_stages();
  std::swap(setup.stages[0], setup.stages[1]);
  setup.stages[0].name = "a \"b\"\n";
  setup.pipelined = false;
  setup.traced = true;
  Pipeline pipeline(setup);
  pipeline.run();
  for (const TileTimes& tile : pipeline.times(0)) {
    EXPECT_GE(tile.asked_ns, pipeline.times(1).back().signalled_ns);
    EXPECT_GE(tile.queued_ns, pipeline.times(1).front().finished_ns);
  }
  EXPECT_THROW((void)pipeline.times(2), InvalidArgument);
  const std::string trace = pipeline.trace();
  EXPECT_THAT(trace, HasSubstr(R"("format_version":1)"));
  EXPECT_THAT(trace, HasSubstr(R"x("name":"stage 0 (a \u0022b\u0022\u000a)")x"));
  EXPECT_EQ(std::ranges::count(trace, 'X'), 2 * 3 * 3);
}

TEST(Pipeline, CheckNamesWhatWentWrongOnce) {
  std::vector<int> finished;
  PipelineSetup setup = two_stages();
  setup.stages[0].launch = [&](const StageLaunch& at) {
    for (const int tile : finished) finish_tile(at.handle, tile);
  };
  setup.pipelined = false;
  setup.timeout_s = 0.01;
  setup.on_timeout = OnTimeout::kNan;
  Pipeline pipeline(setup);
  const auto run_finishing = [&](const std::vector<int>& tiles) {
    finished = tiles;
    pipeline.run();
    pipeline.check();
  };
  EXPECT_THAT(
      [&] {
        run_finishing({0, 2});
      },
      ThrowsMessage<TimeoutError>(
          StrEq("tilepipe.Pipeline: stage 0 (first) finished 2 of its 3 tiles; stage 1 "
                "(second) finished 2 of its 3 tiles and missed its deadline (tile 1 got 0 "
                "of its 1 input tiles)")));
  EXPECT_NO_THROW(pipeline.check());
  EXPECT_THAT(
      [&] {
        run_finishing({0, 1, 2, 3, -7, kNoTile});
      },
      ThrowsMessage<TimeoutError>(HasSubstr("and 2 with ids out of range")));
  EXPECT_THAT(
      [&] {
        run_finishing({0, 1, 2, 2});
      },
      ThrowsMessage<TimeoutError>(HasSubstr("finished 4 of its 3 tiles")));
  EXPECT_NO_THROW(run_finishing({2, 1, 0}));
}

TEST(Pipeline, ARunThatLeavesTilesUnfinishedThrows) {
  bool is_lazy = true;
  PipelineSetup setup = two_stages();
  setup.stages[0].launch = [&, healthy = setup.stages[0].launch](const StageLaunch& at) {
    if (!std::exchange(is_lazy, false)) healthy(at);
  };
  setup.pipelined = false;
  setup.timeout_s = 0.01;
  Pipeline pipeline(setup);
  EXPECT_THROW(pipeline.run(), TimeoutError);
  EXPECT_NO_THROW(pipeline.run());
  EXPECT_NO_THROW(pipeline.check());
}

TEST(Pipeline, ALaunchThatThrowsEndsTheRunAtOnce) {
  bool must_throw = true;
  PipelineSetup setup = two_stages();
  setup.stages[0].launch = [&, healthy = setup.stages[0].launch](const StageLaunch& at) {
    if (std::exchange(must_throw, false)) throw std::domain_error("mine");
    healthy(at);
  };
  setup.timeout_s = 1e6;
  Pipeline pipeline(setup);
  EXPECT_THROW(pipeline.run(), std::domain_error);
  EXPECT_THROW(pipeline.check(), TimeoutError);
  pipeline.run();
  EXPECT_NO_THROW(pipeline.check());
}

}  // namespace
}  // namespace tilepipe::protocol
