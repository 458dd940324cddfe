#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "plan/cost_model.hpp"
#include "plan/planner.hpp"
#include "scenarios.hpp"

namespace tilepipe::sim {
namespace {

Scenario on_two_gpus(std::int64_t tokens, const Machine& machine = h100_node()) {
  return {{machine, {2}}, paper_shape(tokens)};
}

ChainShape random_chain(std::mt19937& random) {
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  ChainShape shape{.tokens = up_to(900), .layer_count = up_to(2) == 1 ? 2 : up_to(kMaxLayers)};
  std::int64_t width = up_to(3000);
  for (int index = 0; index < shape.layer_count; ++index) {
    const bool is_last = index + 1 == shape.layer_count;
    shape.layer_storage[index] = {
        .inputs = width,
        .outputs = up_to(up_to(4) == 1 ? 100 : 3000),
        .gated = shape.layer_count == 2 && !is_last && up_to(2) == 1,
        .activation = is_last ? Activation::kIdentity : Activation::kSilu};
    width = shape.layer_storage[index].outputs;
  }
  return shape;
}

TEST(Simulator, EveryPlanEndsAndNoneBeatsTheHardware) {
  const unsigned seed = std::random_device()();
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  const Machine rack = find_shipped_machine("gb200-nvl72").value();
  for (const int count : {1, 2, 3, 4, 5, 8, 11, 72}) {
    for (const Tensors tensors : {Tensors::kUsual, Tensors::kFirst, Tensors::kEvery}) {
      const Devices devices{count, /*are_partitions=*/tensors == Tensors::kUsual && count <= 11};
      const ChainShape shape = random_chain(random);
      Comparison comparison({{rack, devices, Power::kSustained}, shape, tensors});
      for (const Strategy strategy : kStrategies) {
        const double fastest_us =
            flops(shape) / (rack.peak_tflops * 1e6 * (devices.are_partitions ? 1 : count));
        EXPECT_GT(comparison.predict(strategy).times.latency_us, fastest_us)
            << name(strategy) << " on " << count;
      }
    }
  }
}

TEST(Simulator, AgreesWithTheCostModelOnOneGpu) {
  const Machine machine = h100_node();
  for (const std::int64_t tokens : {1, 100, 777, 4096}) {
    const ChainShape shape = mlp_shape(tokens, 4096, 14336, Activation::kSilu, /*gated=*/true);
    const double modelled_us =
        predict_us(kHopperSpec, machine, {shape},
                   choose_plan(shape, {kHopperSpec, machine, machine.sms}), 0, 2);
    EXPECT_NEAR(Comparison({{machine}, shape}).one_gpu_us() / modelled_us, 1, 0.06) << tokens;
  }
}

TEST(Simulator, AConsumerOverlapsItsProducerButNeverOvertakesIt) {
  Comparison comparison(on_two_gpus(4096));
  const Prediction prediction = comparison.predict(Strategy::kPipeline);
  double first_store_us = prediction.times.latency_us;
  double first_read_us = first_store_us;
  for (const Slice& slice : comparison.timeline_of(prediction)) {
    if (slice.device == 0 && slice.is_store)
      first_store_us = std::min(first_store_us, slice.end_us);
    if (slice.device == 1 && slice.what == "main_loop")
      first_read_us = std::min(first_read_us, slice.begin_us);
  }
  const std::vector<double>& ends_us = prediction.times.device_end_us;
  EXPECT_GE(first_read_us, first_store_us + h100_node().links->latency_us - 1e-6);
  EXPECT_LT(first_read_us, ends_us[0] / 4);
  EXPECT_GT(ends_us[1], ends_us[0]);
}

TEST(Simulator, ASlowLinkBoundsAPipeline) {
  Machine machine = h100_node();
  machine.links->store_gb_per_s = 1;
  const double link_us = transfer_us(2048 * 8192 * kElementBytes, 1);
  const Prediction slow = Comparison(on_two_gpus(2048, machine)).predict(Strategy::kPipeline);
  EXPECT_GT(slow.times.device_end_us[0], link_us);
  EXPECT_LT(slow.times.device_end_us[0], 1.05 * link_us);
}

TEST(Simulator, AnFp8PipelineSendsHalfTheBytes) {
  Machine machine = h100_node();
  machine.links->store_gb_per_s = 1;
  Scenario scenario = on_two_gpus(2048, machine);
  scenario.shape = with_main_loop(scenario.shape, MainLoop::kFp8);
  const double link_us = transfer_us(2048 * 8192, 1);
  const Prediction slow = Comparison(scenario).predict(Strategy::kPipeline);
  EXPECT_GT(slow.times.device_end_us[0], link_us);
  EXPECT_LT(slow.times.device_end_us[0], 1.1 * link_us);
  EXPECT_GT(slow.times.device_end_us[1], slow.times.device_end_us[0]);
}

TEST(Simulator, EveryQuantisedPlanEnds) {
  std::mt19937 random(7);
  for (const MainLoop main_loop : {MainLoop::kFp8, MainLoop::kMxfp8}) {
    for (const int count : {2, 4, 8}) {
      Comparison comparison(
          {{h100_node(), {count}}, with_main_loop(random_chain(random), main_loop)});
      for (const Strategy strategy : kStrategies)
        EXPECT_GT(comparison.predict(strategy).times.latency_us, 0);
    }
  }
}

TEST(Simulator, SignalsCostThePipelineAndNotItsBaselines) {
  for (double Interconnect::*cost : {&Interconnect::fence_us, &Interconnect::latency_us}) {
    Machine machine = h100_node();
    (*machine.links).*cost += 50;
    const auto added_us = [&](Strategy strategy) {
      return latency_us(on_two_gpus(512, machine), strategy) -
             latency_us(on_two_gpus(512), strategy);
    };
    EXPECT_NEAR(added_us(Strategy::kPipeline), 50, 1);
    EXPECT_EQ(added_us(Strategy::kMicroBatch), 0);
  }
}

TEST(Simulator, AnOwnerWaitsForItsAddends) {
  Machine machine = h100_node();
  machine.links->latency_us = 1000;
  Scenario scenario = on_two_gpus(512, machine);
  scenario.tensors = Tensors::kFirst;
  EXPECT_GT(latency_us(scenario, Strategy::kTensorPipelined), 1000);
}

TEST(Simulator, PartitionsUseNoLinkAndShareOneGpusLimits) {
  Machine machine = h100_node();
  machine.links.reset();
  Comparison comparison({{machine, {4, /*are_partitions=*/true}}, paper_shape(2048)});
  for (const Strategy strategy : kStrategies) {
    EXPECT_GT(comparison.predict(strategy).times.latency_us, 0.98 * comparison.one_gpu_us())
        << name(strategy);
  }
}

TEST(Simulator, APartitionGainsNoClockSpeedFromAnIdleOne) {
  // With one micro-batch, the two partitions take turns.
  const ChainShape shape = paper_shape(1024);
  const ParallelPlan plan =
      make_parallel_plan(shape, {.devices = 2, .shares_memory = true}, Strategy::kMicroBatch);
  const Machine machine = h100_node();
  const auto call_us = [&](Power power) {
    return Simulator({machine, {2, /*are_partitions=*/true}, power}).play(plan, 1024).latency_us;
  };
  const double held_us = flops(shape) / (machine.power_tflops * 1e6 * 64 / machine.sms);
  EXPECT_GT(call_us(Power::kSustained), held_us);
  EXPECT_LT(call_us(Power::kBurst), held_us);
}

TEST(Simulator, PartitionsStartOneAfterAnother) {
  Comparison comparison({{h100_node(), {8, /*are_partitions=*/true}}, paper_shape(256)});
  std::vector<double> starts_us(8, 1e9);
  for (const Slice& slice : comparison.timeline_of({Strategy::kTensorPipelined})) {
    if (slice.what != "main_loop") continue;
    starts_us.at(slice.device) = std::min(starts_us.at(slice.device), slice.begin_us);
  }
  EXPECT_NEAR(std::ranges::max(starts_us) - std::ranges::min(starts_us), 4.5, 0.1);
}

TEST(Simulator, PartitionsHaveTheSizesThatAnH100Grants) {
  for (const auto& [count, sms] : {std::pair{2, 64}, {4, 32}, {8, 16}}) {
    EXPECT_EQ(sms_of_each(h100_node(), {count, /*are_partitions=*/true}), sms);
  }
}

TEST(Simulator, ASlowCopyEngineHoldsUpTheConsumerButNoGemmOfTheProducer) {
  const ParallelPlan plan = make_parallel_plan(paper_shape(2048), {2}, Strategy::kMicroBatch, 4);
  const auto last_gemms_us = [&](double copy_gb_per_s) {
    Machine machine = h100_node();
    machine.links->copy_gb_per_s = copy_gb_per_s;
    Timeline timeline;
    Simulator({machine, {2}}).play(plan, 2048, &timeline);
    std::array<double, 2> ends_us{};
    for (const Slice& slice : timeline) {
      if (slice.what == "cublaslt") ends_us.at(slice.device) = slice.end_us;
    }
    return ends_us;
  };
  EXPECT_NEAR(last_gemms_us(1)[0], last_gemms_us(400)[0], 1e-3);
  EXPECT_GT(last_gemms_us(1)[1], transfer_us(2048 * 8192 * kElementBytes, 1));
}

TEST(Simulator, MicroBatchingTakesItsBestCount) {
  const Scenario scenario = on_two_gpus(4096);
  const Prediction best = Comparison(scenario).predict(Strategy::kMicroBatch);
  for (const int count : {1, 32}) {
    const ParallelPlan plan = make_parallel_plan(scenario.shape, {2}, Strategy::kMicroBatch, count);
    EXPECT_LT(best.times.latency_us, Simulator(scenario.conditions).play(plan, 4096).latency_us);
  }
}

TEST(Simulator, APlanThatWaitsForNobodyIsReported) {
  ParallelPlan plan = make_parallel_plan(paper_shape(256), {2}, Strategy::kPipeline);
  plan.steps.erase(plan.steps.begin());
  EXPECT_THROW(Simulator({h100_node(), {2}}).play(plan, 256), std::logic_error);
}

TEST(Simulator, EndsWithTheSmallestAndLargestFiguresThatAFileMayHold) {
  for (double Machine::*figure :
       {&Machine::dram_gb_per_s, &Machine::sm_tflops, &Machine::signal_us}) {
    for (const double value : {1e-4, 1e7}) {
      Machine machine = h100_node();
      machine.*figure = value;
      EXPECT_TRUE(std::isfinite(latency_us(on_two_gpus(300, machine), Strategy::kTensorPipelined)));
    }
  }
}

}  // namespace
}  // namespace tilepipe::sim
