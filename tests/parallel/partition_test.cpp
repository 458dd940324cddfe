// The strategies and the sum kernel on partitions of one GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>

#include "backend/backend.hpp"
#include "backend/cuda/peers.hpp"
#include "backend/cuda/streams.hpp"
#include "backend/gpus.hpp"
#include "measure/timing.hpp"
#include "subject.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

constexpr Device kGpu = Device::cuda(0);

class OnPartitions : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu::count() == 0) GTEST_SKIP() << gpu::why_unavailable();
    if (gpu::properties(0).compute_capability != gpu::kHopperCapability)
      GTEST_SKIP() << "no Hopper";
  }

  static std::vector<Processor> split(int count) {
    const std::vector<Partition> parts = partitions(count);
    return {parts.begin(), parts.end()};
  }
};

TEST_F(OnPartitions, EveryStrategyMatchesTheReferenceDirectlyAndFromAGraph) {
  Subject subject({.shape = mlp_shape(700, 1031, 2500, Activation::kSilu, true),
                   .biased = true,
                   .residual = true},
                  kGpu);
  for (const int count : {2, 4, 8}) {
    const std::vector<Processor> devices = split(count);
    for (const Strategy strategy : kStrategies) {
      SCOPED_TRACE(std::string(name(strategy)) + " on " + std::to_string(count));
      const ParallelBlock block =
          subject.build({.devices = devices,
                         .strategy = strategy,
                         .options = {.timeout_s = 1, .on_timeout = OnTimeout::kNan}},
                        {.separate_memories = count == 4});
      EXPECT_EQ(block.fallback_reason(), "");
      ParallelCall call = subject.call(700);
      const Recording replay = Timer(kGpu).record(2, [&](CUstream_st* stream, int /*set*/) {
        call.stream = stream;
        block(call);
      });
      EXPECT_LT(subject.error(call, [&] { replay(0); }), 1) << "from a graph";
      EXPECT_LT(subject.error(block, 700), 1);
      EXPECT_LT(subject.error(block, 3, {.slowed_device = 0, .delay_ns = 100'000}), 1);
      ASSERT_EQ(missed_deadline_text(), "");
    }
  }
}

TEST_F(OnPartitions, NcclServesAGroupOfOne) {
  Subject subject(uneven_mlp(200), kGpu);
  const Group alone{.device = kGpu, .all_gather = [](auto mine, auto all) {
                      std::ranges::copy(mine, all.begin());
                    }};
  const ParallelBlock block =
      subject.build({.group = alone, .strategy = Strategy::kTensor}, {.needs_nccl = true});
  EXPECT_TRUE(plan_of(block, 200).topology.has_nccl);
  EXPECT_LT(subject.error(block, 200), 1);
  EXPECT_EQ(missed_deadline_text(), "");
}

TEST_F(OnPartitions, TheAllReduceReachesMostOfCopyBandwidth) {
  constexpr std::int64_t kTokens = 8192;
  constexpr std::int64_t kWidth = 8192;
  constexpr std::size_t kBytes = kTokens * kWidth * kElementBytes;
  const std::array memory{Buffer(kGpu, kBytes), Buffer(kGpu, kBytes), Buffer(kGpu, kBytes)};
  for (const Buffer& each : memory) fill_random(kGpu, DType::kBFloat16, each, 1, 0);
  const auto half_of = [&](int buffer, int half) {
    return Matrix{static_cast<std::uint16_t*>(memory[buffer].data()) + half * kWidth / 2, kTokens,
                  kWidth / 2, kWidth};
  };

  const std::vector<Partition> halves = partitions(2);
  const std::array streams{halves[0].make_stream(), halves[1].make_stream()};
  const gpu::Event event = gpu::make_event(0);
  const double sum_us = time_us(kGpu, 1, [&](CUstream_st* stream, int /*set*/) {
    gpu::record(event, stream);
    for (const int half : {0, 1}) {
      gpu::wait_for(event, streams[half].get());
      const Sum sum{.addend_count = 2,
                    .target_count = 1,
                    .addends = {half_of(0, half), half_of(1, half)},
                    .targets = {half_of(2, half)}};
      run_action(SumAfterBarrier{sum},
                 {kGpu, streams[half].get(), {}, {.max_sms = halves[half].sms()}});
    }
    for (const gpu::Stream& each : streams) {
      gpu::record(event, each.get());
      gpu::wait_for(event, stream);
    }
  });
  const double copy_us = time_us(kGpu, 1, [&](CUstream_st* stream, int /*set*/) {
    gpu::copy_by_driver({{memory[0].data(), kTokens, kWidth}, {memory[2].data(), kTokens, kWidth}},
                        stream);
  });

  const double sum_gb_per_s = 3e-3 * kBytes / sum_us;
  const double copy_gb_per_s = 2e-3 * kBytes / copy_us;
  std::printf("read and written on %s: the sum on 2 partitions %.0f GB/s, a copy %.0f GB/s\n",
              gpu::properties(0).name.c_str(), sum_gb_per_s, copy_gb_per_s);
  EXPECT_GT(sum_gb_per_s, 0.7 * copy_gb_per_s);
}

}  // namespace
}  // namespace tilepipe
