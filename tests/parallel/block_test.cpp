// Every strategy on CPU threads, which run the plans, flags and epochs of GPUs.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <thread>

#include "subject.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class OnThreads : public testing::TestWithParam<Strategy> {
 protected:
  static ParallelSetup setup(int devices) {
    return {.devices = cpu_threads(devices), .strategy = GetParam()};
  }
};

TEST_P(OnThreads, AnMlpMatchesTheReference) {
  Subject subject(uneven_mlp(131));
  for (const int devices : {1, 2, 3, 4, 8}) {
    if (GetParam() == Strategy::kHybrid && devices % 2 == 1) continue;
    SCOPED_TRACE(devices);
    const ParallelBlock block = subject.build(setup(devices), {.separate_memories = devices == 4});
    EXPECT_EQ(block.fallback_reason(), "");
    EXPECT_LT(subject.error(block, 131, {.micro_batches = devices == 2 ? 3 : 1}), 1);
    EXPECT_LT(subject.error(block, 1), 1);
    block(subject.call(0));
  }
}

TEST_P(OnThreads, AQuantisedMlpMatchesTheReference) {
  for (const Recipe recipe : {Recipe::kFp8Block, Recipe::kMxfp8}) {
    Subject subject(quantized(uneven_mlp(20), Quantization{recipe}));
    const ParallelBlock block = subject.build(setup(2));
    EXPECT_LT(subject.error(block, 20), 1) << name(recipe);

    ParallelCall call = subject.call(1);
    call.dtype = DType::kFloat16;  // The biases are BF16.
    EXPECT_THAT([&] { block(call); }, ThrowsMessage<InvalidArgument>(HasSubstr("dtype")));
  }
}

TEST_P(OnThreads, ChainsMatchTheReference) {
  for (const auto& [layers, devices] : {std::pair(1, 2), {3, 2}, {4, 4}, {8, 8}}) {
    SCOPED_TRACE(layers);
    Subject subject(chain_of(layers, 20));
    EXPECT_LT(subject.error(subject.build(setup(devices)), 20), 1);
  }
}

TEST_P(OnThreads, TakesAliasedAndMisalignedTensors) {
  Subject subject(uneven_mlp(9));
  const ParallelBlock block = subject.build(setup(2));
  ParallelCall call = subject.call(9);
  call.residual = call.x;
  call.out.data = const_cast<void*>(call.x.data);
  EXPECT_LT(subject.error(call, [&] { block(call); }), 1);

  call = subject.call(4);
  call.x.row_stride += 1;
  call.residual->column_stride = 2;
  call.out = {static_cast<std::uint16_t*>(call.out.data) + 1, 4, call.out.columns, 1, 5};
  EXPECT_LT(subject.error(call, [&] { block(call); }), 1);
  call.residual.reset();
  EXPECT_LT(subject.error(call, [&] { block(call); }), 1);
}

TEST_P(OnThreads, SurvivesASlowDeviceWhileTheEpochWraps) {
  Subject subject(uneven_mlp(9));
  const ParallelBlock block = subject.build(setup(4));
  for (int call = 0; call < 4; ++call) {
    ParallelOverrides overrides{.slowed_device = call, .delay_ns = 3'000'000};
    if (call == 0) overrides.epoch = UINT32_MAX - 1;
    EXPECT_LT(subject.error(block, 9, overrides), 1) << call;
  }
}

INSTANTIATE_TEST_SUITE_P(, OnThreads, testing::ValuesIn(kStrategies),
                         [](const auto& test) { return std::string(name(test.param)); });

TEST(ParallelBlock, AOneLayerChainMayOverwriteItsInput) {
  BlockSpec spec = chain_of(1, 9);
  spec.shape.layer_storage[0] = {256, 256};
  Subject subject(spec);
  const ParallelBlock block =
      subject.build({.devices = cpu_threads(2), .strategy = Strategy::kPipeline});
  ParallelCall call = subject.call(9);
  call.out.data = const_cast<void*>(call.x.data);
  EXPECT_LT(
      subject.error(call, [&] { run(block, call, {.slowed_device = 1, .delay_ns = 20'000'000}); }),
      1);
}

TEST(ParallelBlock, AMissingProducerGivesNanAndOneReport) {
  Subject subject(chain_of(2, 9));
  const ParallelBlock block =
      subject.build({.devices = cpu_threads(2),
                     .strategy = Strategy::kPipeline,
                     .options = {.timeout_s = 0.5, .on_timeout = OnTimeout::kNan}});
  EXPECT_TRUE(std::isnan(subject.error(block, 9, {.omitted_device = 0})));
  EXPECT_THAT(missed_deadline_text(), HasSubstr("device 1"));
  EXPECT_LT(subject.error(block, 9), 1);
  EXPECT_EQ(missed_deadline_text(), "");
}

TEST(ParallelBlock, AutoKeepsOnlyTheWinnersShardsAndSharesItsChoice) {
  Subject subject(uneven_mlp(9));
  const ParallelBlock first = subject.build({.devices = cpu_threads(4)});
  ASSERT_EQ(first.choices().size(), 1);
  EXPECT_EQ(first.choices()[0].most_tokens, 9);
  EXPECT_EQ(first.fallback_reason(), "");
  const ParallelBlock named =
      subject.build({.devices = cpu_threads(4), .strategy = first.choices()[0].strategy});
  EXPECT_EQ(first.weight_bytes(), named.weight_bytes());

  Subject other(uneven_mlp(9));
  const ParallelBlock second = other.build({.devices = cpu_threads(4), .share_with = &first});
  EXPECT_EQ(&second.choices(), &first.choices());
  const auto keep_calling = [](Subject& data, const ParallelBlock& block, int tokens) {
    for (int i = 0; i < 5; ++i) EXPECT_LT(data.error(block, tokens), 1);
  };
  const std::jthread beside([&] { keep_calling(other, second, 4); });
  keep_calling(subject, first, 9);
}

TEST(ParallelBlock, EachDeviceHoldsOnlyItsShare) {
  const Subject subject({.shape = mlp_shape(1, 256, 512, Activation::kRelu, false)});
  for (const Strategy strategy : kStrategies) {
    const ParallelBlock block = subject.build({.devices = cpu_threads(4), .strategy = strategy});
    constexpr double kShare = 2 * 256 * 512 * kElementBytes / 4.0;
    ASSERT_EQ(block.weight_bytes().size(), 4);
    for (const std::size_t bytes : block.weight_bytes()) EXPECT_NEAR(bytes, kShare, kShare / 100);
  }
}

TEST(ParallelBlock, RefusesBadSetupsAndCalls) {
  const Subject subject(uneven_mlp(9));
  const auto refuses = [](const std::string& text) {
    return ThrowsMessage<InvalidArgument>(HasSubstr(text));
  };
  const auto building = [&](const ParallelSetup& setup) {
    return [&subject, setup] { static_cast<void>(subject.build(setup)); };
  };
  EXPECT_THAT(building({}), refuses("ParallelMlp: got 0 devices"));
  EXPECT_THAT(building({.devices = cpu_threads(9)}), refuses("1 to 8"));
  EXPECT_THAT(building({.devices = {Device::cpu(), Device::cuda(0)}}),
              refuses("the CPU and GPU 0"));
  EXPECT_THAT(building({.devices = {Device::cuda(0), Device::cuda(0)}}), refuses("different GPUs"));
  EXPECT_THAT(building({.devices = cpu_threads(3), .strategy = Strategy::kHybrid}),
              refuses("even"));

  const ParallelBlock block =
      subject.build({.devices = cpu_threads(2), .strategy = Strategy::kTensor});
  EXPECT_THAT(building({.devices = cpu_threads(2), .share_with = &block}), refuses("share_with"));
  std::vector<std::uint16_t> memory(21 * 136);
  const Matrix ten{memory.data(), 10, 136};
  EXPECT_THAT([&] { block({.x = ten, .out = ten}); }, refuses("10 tokens, but max_tokens is 9"));
  ParallelCall call = subject.call(2);
  call.x.columns -= 1;
  EXPECT_THAT([&] { block(call); }, refuses("x is [2, 135]"));
  call = {.x = {memory.data(), 2, 136}, .out = {memory.data() + 136, 2, 136}};
  EXPECT_THAT([&] { block(call); }, refuses("overlaps x"));
}

}  // namespace
}  // namespace tilepipe
