// Timelines and summaries of made-up records.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "measure/trace_events.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

using testing::DoubleEq;
using testing::ElementsAre;
using testing::Pointwise;

/// Too large for a double to hold to the nanosecond, as a GPU's clock is.
constexpr std::uint64_t kClockNs = 1'700'000'000'000'000'001;

/// Microseconds after the clock's reading above.
struct Times {
  int start, taken, first_data, multiplied, reduced, stored, published;
};

TaskRecord record(std::uint64_t worker, Times times, std::uint64_t input_wait_ns = 0) {
  const auto at = [](std::uint64_t time_us) { return kClockNs + 1000 * time_us; };
  return {.worker_start_ns = at(times.start),
          .drawn_ns = at(times.taken),
          .taken_ns = at(times.taken),
          .first_data_ns = at(times.first_data),
          .multiplied_ns = at(times.multiplied),
          .reduced_ns = at(times.reduced),
          .stored_ns = at(times.stored),
          .published_ns = at(times.published),
          .input_wait_ns = input_wait_ns,
          .worker = worker};
}

/// Two tiles, and then one tile in two pieces. SM 7 runs the first task and the last, SM 3 the
/// second, and SM 5 the third.
class Traced : public testing::Test {
 protected:
  [[nodiscard]] Trace trace(bool pipelined = true) const {
    TraceLayout layout;
    const int stages = pipelined ? shape.layer_count : 1;
    for (int first = 0; first < shape.layer_count; first += stages)
      layout.add(make_schedule(shape, plan, first, stages));
    EXPECT_EQ(layout.record_count, records.size());
    return make_trace(layout, records);
  }

  /// Summed over the workers.
  [[nodiscard]] PhaseTimes total_us(int workers, bool pipelined = true) const {
    PhaseTimes times = summarize(trace(pipelined), workers).phase_us;
    for (double& time_us : times) time_us *= workers;
    return times;
  }

  ChainShape shape = mlp_shape(8, 256, 512, Activation::kRelu, false);
  Plan plan{1, 2, {StagePlan{}, StagePlan{.splits = 2}}};
  std::vector<TaskRecord> records{
      record(7, {0, 1, 3, 13, 13, 15, 18}), record(3, {1, 2, 4, 16, 16, 19, 20}),
      record(5, {1, 2, 19, 25, 25, 26, 28}, 17'000), record(7, {0, 16, 21, 27, 30, 32, 33}, 5000)};
};

TEST_F(Traced, PhasesShareOutTheTimeOfEverySm) {
  const TraceSummary summary = summarize(trace(), 4);
  EXPECT_EQ(summary.span_us, 33);
  EXPECT_EQ(summary.busy_workers, 3);
  // SM 5 starts in the second stage, so it waits where the others ramp up. The fourth SM is idle.
  const PhaseTimes expected{3 + 4 + 2, 17 + 6, 10 + 12 + 6 + 6, 3, 2 + 3 + 1 + 2, 1 + 14 + 7 + 33};
  EXPECT_THAT(total_us(4), Pointwise(DoubleEq(), expected));
}

TEST_F(Traced, CountsAtLeastTheWorkersThatItSaw) {
  EXPECT_EQ(summarize(trace(), 1).workers, 3);
}

TEST_F(Traced, StagesHaveTheMeansOfTheirTasks) {
  const auto figures = [&](int index) {
    const StageSummary stage = summarize(trace(), 3).stages.at(index);
    return std::vector<double>{static_cast<double>(stage.tasks),
                               stage.begin_us,
                               stage.end_us,
                               stage.phase_us[static_cast<int>(Phase::kMainLoop)],
                               stage.signal_us,
                               stage.input_wait_us};
  };
  EXPECT_THAT(figures(0), ElementsAre(2, 3, 20, 11, 2, 0));
  // The last tile has no reader, and so no signal.
  EXPECT_THAT(figures(1), ElementsAre(2, 19, 32, 6, 1, 11));
}

TEST_F(Traced, EachLaunchHasItsOwnRampAndTail) {
  records[2] = record(5, {19, 23, 24, 30, 30, 31, 32});
  records[3] = record(7, {22, 23, 25, 31, 34, 36, 36});
  const PhaseTimes expected{3 + 4 + 4 + 5, 0, 34, 3, 8, (5 + 1 + 20) + (16 + 5)};
  EXPECT_THAT(total_us(3, false), Pointwise(DoubleEq(), expected));
}

TEST_F(Traced, TimesThatAreUnsetOrOutOfOrderStillAddUp) {
  records[0].published_ns = records[0].stored_ns - 32;
  records[1].reduced_ns = 0;
  records[2].published_ns = 0;
  records[3].first_data_ns = records[0].stored_ns - 500;
  const PhaseTimes times = total_us(4);
  EXPECT_DOUBLE_EQ(std::reduce(times.begin(), times.end()), 4 * 33);
  EXPECT_THAT(times, testing::Each(testing::AllOf(testing::Ge(0), testing::Le(4 * 33))));
  EXPECT_EQ(summarize(trace(), 4).stages[0].signal_us, 0.5);
}

TEST_F(Traced, RanksWithoutATileAreLeftOut) {
  const PhaseTimes alone = total_us(4);
  plan.cluster_size = 2;
  // The GPU's loader writes its wait even there.
  const TaskRecord spare{0, 0, 0, 0, 0, 0, 0, 0, 9000, 0};
  records = {records[0], records[1], records[2], spare, records[3], spare};
  EXPECT_EQ(trace().tasks.size(), 4);
  EXPECT_EQ(total_us(4), alone);
}

TEST_F(Traced, ATileWithoutARecordIsAnError) {
  records[2] = {};
  EXPECT_THROW((void)trace(), DeviceError);
}

TEST_F(Traced, EventsPutSignalsOnTheirOwnTrack) {
  const auto file =
      nlohmann::json::parse(to_trace_events(make_timeline({{"GPU", trace()}}, true), "SM"));
  std::map<int, std::string> titles;
  std::map<std::string, std::vector<std::string>> slices;
  for (const nlohmann::json& event : file.at("traceEvents")) {
    if (event.at("name") == "thread_name") titles[event.at("tid")] = event.at("args").at("name");
    if (event.at("ph") != "X") continue;
    const nlohmann::json& task = event.at("args");
    const nlohmann::json row = {event.at("name"),  event.at("ts"),     event.at("dur"),
                                task.at("ticket"), task.at("k_begin"), task.at("k_end")};
    slices[titles.at(event.at("tid"))].push_back(row.dump());
  }
  EXPECT_EQ(titles.size(), 6);
  EXPECT_THAT(slices["SM 007"],
              ElementsAre(R"(["ramp 0",0.0,3.0,0,0,4])", R"(["main_loop 0",3.0,10.0,0,0,4])",
                          R"(["epilogue 0",13.0,2.0,0,0,4])", R"(["waiting 1",15.0,6.0,3,4,8])",
                          R"(["main_loop 1",21.0,6.0,3,4,8])", R"(["reduction 1",27.0,3.0,3,4,8])",
                          R"(["epilogue 1",30.0,2.0,3,4,8])"));
  EXPECT_THAT(slices["SM 007 signals"], ElementsAre(R"(["signal 0",15.0,3.0,0,0,4])"));
}

TEST_F(Traced, AStageThatExchangesTilesWithAPeerWaitsAndSignals) {
  TraceLayout layout;
  layout.add(make_schedule(shape, plan)).roles = {StageRole{.layer = 2, .awaits_peer = true},
                                                  StageRole{.layer = 3, .signals_peer = true}};
  const TraceSummary summary = summarize(make_trace(layout, records), 3);
  ASSERT_EQ(summary.stages.size(), 4);
  EXPECT_EQ(summary.stages[2].phase_us[static_cast<int>(Phase::kWaiting)], 2);
  EXPECT_EQ(summary.stages[3].signal_us, (2 + 1) / 2.0);
}

/// Its main loops are [3, 16) and [19, 27) on two devices, of which the first starts 10 us later.
/// A third has no task.
Timeline staggered(const Trace& trace, bool has_one_clock) {
  Trace later = trace;
  later.origin_ns += 10'000;
  return make_timeline({{"late", later}, {"early", trace}, {"idle"}}, has_one_clock);
}

TEST_F(Traced, DevicesWithOneClockShowTheirOverlap) {
  const Timeline timeline = staggered(trace(), true);
  EXPECT_EQ(timeline.span_ns, 43'000);
  EXPECT_EQ(multiplying_ns(timeline, 0), 13'000 + 8'000);
  EXPECT_EQ(overlapped_ns(timeline, 0), 3'000 + 7'000);  // [13, 16) and [19, 26)
  EXPECT_EQ(overlapped_ns(timeline, 1), 3'000 + 7'000);
  EXPECT_EQ(overlapped_ns(timeline, 2), 0);
  const std::vector<double> workers = multiplying_workers(timeline, 0, 43);
  EXPECT_THAT(std::vector(workers.begin() + 12, workers.begin() + 15), ElementsAre(0, 1, 2));
  EXPECT_EQ(std::reduce(workers.begin(), workers.end()), 10 + 12 + 6 + 6);
}

TEST_F(Traced, DevicesWithClocksOfTheirOwnClaimNoOverlap) {
  const Timeline timeline = staggered(trace(), false);
  EXPECT_EQ(timeline.span_ns, 33'000);
  EXPECT_EQ(overlapped_ns(timeline, 0), std::nullopt);
}

TEST_F(Traced, EventsGiveEachDeviceAProcess) {
  const auto file = nlohmann::json::parse(to_trace_events(staggered(trace(), true), "SM"));
  std::map<int, std::string> titles;
  std::map<std::string, double> begin_us;
  for (const nlohmann::json& event : file.at("traceEvents")) {
    if (event.at("name") == "process_name") titles[event.at("pid")] = event.at("args").at("name");
    if (event.at("ph") == "X") begin_us.emplace(titles.at(event.at("pid")), event.at("ts"));
  }
  EXPECT_EQ(titles.size(), 3);
  EXPECT_THAT(begin_us, ElementsAre(testing::Pair("early", 0), testing::Pair("late", 10)));
}

}  // namespace
}  // namespace tilepipe
