#include "measure/reference.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "core/number_format.hpp"
#include "core/slice.hpp"
#include "measure/harness.hpp"

namespace tilepipe {
namespace {

using testing::ElementsAre;

std::vector<std::uint16_t> bf16(std::initializer_list<float> values) {
  std::vector<std::uint16_t> bits;
  for (const float value : values) bits.push_back(from_float(DType::kBFloat16, value));
  return bits;
}

TEST(Reference, MatchesAWorkedExample) {
  const auto x = bf16({1, 2});
  const auto gate = bf16({1, 1, -1, -1});  // 3 and -3; with the bias 4 and -2; then 16 and 0.
  const auto up = bf16({2, 0, 1, 0});      // Transposed: 4 and 0; with the bias 5 and 1.
  const auto down = bf16({0.5, 9, -1, 9});
  const auto ones = bf16({1});
  const auto residual = bf16({100, 200});
  const ConstVector bias{ones.data(), 2, 0};
  const Chain chain{
      .operation = "test",
      .x = {x.data(), 1, 2},
      .layer_storage = {Layer{ConstMatrix{up.data(), 2, 2}.transposed(),
                              ConstMatrix{gate.data(), 2, 2}, bias, bias, Activation::kRelu2},
                        Layer{.weight = {down.data(), 2, 2}, .bias = bias}},
      .layer_count = 2,
      .residual = ConstMatrix{residual.data(), 1, 2}};
  EXPECT_THAT(reference(chain), ElementsAre(40 + 1 + 100, -80 + 1 + 200));
}

TEST(RelativeError, IsANormRatioThatNanFails) {
  const std::vector<float> expected{3, 4};
  EXPECT_DOUBLE_EQ(relative_error(std::vector<float>{3, 5}, expected), 0.2);
  EXPECT_FALSE(relative_error(std::vector<float>{3, NAN}, expected) < 1);
  EXPECT_FALSE(relative_error(std::vector<float>{3}, expected) < 1);
  EXPECT_EQ(relative_error(std::vector<float>{0}, std::vector<float>{0}), 0);
}

TEST(RandomBlock, HasTheShapeAskedForAndResultsNearOne) {
  BlockSpec spec{.shape = mlp_shape(50, 99, 136, Activation::kIdentity, true)};
  for (const bool transposed : {false, true}) {
    for (const bool merged : {false, true}) {
      spec.shape.layer_storage[0].transposed = transposed;
      spec.merged_gate = merged;
      const RandomBlock block(Device::cpu(), spec);
      const Chain chain = block.chain(0, 50);
      const Layer& first = chain.layers().front();
      EXPECT_EQ(shape_of(chain), spec.shape);
      EXPECT_EQ(merge_rows(*first.gate, first.weight).has_value(), merged);
      const std::vector<float> y = reference(chain);
      EXPECT_NEAR(std::inner_product(y.begin(), y.end(), y.begin(), 0.0) / (50 * 99), 1, 0.2);
    }
  }
}

/// These run on the GPU where there is one.
class CheckedRun : public testing::TestWithParam<Activation> {};

TEST_P(CheckedRun, PassesOnlyIfEveryRowWasComputed) {
  const BlockSpec spec{
      .shape = mlp_shape(300, 72, 200, GetParam(), true), .biased = true, .residual = true};
  const RandomBlock block(default_device(), spec);
  Candidate all_rows = Harness(chain_operation(block, 300)).record({});
  const double error = all_rows.verify().error;
  EXPECT_GT(error, 1e-4);
  EXPECT_LT(error, error_limit(spec.shape));
  all_rows.replay = Harness(chain_operation(block, 299)).record({}).replay;
  EXPECT_TRUE(std::isnan(all_rows.verify().error));
  EXPECT_THROW(measure({all_rows}, {.rounds = 1}).front().require_passed(), WrongResult);
}

INSTANTIATE_TEST_SUITE_P(, CheckedRun,
                         testing::Values(Activation::kIdentity, Activation::kRelu,
                                         Activation::kRelu2, Activation::kGelu,
                                         Activation::kGeluTanh, Activation::kSilu),
                         [](const auto& test) { return std::string(name(test.param)); });

/// These run on the GPU where there is one.
class QuantizedRun : public testing::TestWithParam<Recipe> {};

TEST_P(QuantizedRun, PassesOnEitherRouteButNotWithWrongScales) {
  const Device device = default_device();
  const BlockSpec spec{.shape = mlp_shape(40, 272, 400, Activation::kSilu, true)};
  RandomBlock block(device, quantized(spec, Quantization{GetParam()}));
  Harness harness(chain_operation(block, 40));
  const Measurement own = harness.record({}).verify();
  EXPECT_LT(own.error_limit, own.route.plan && own.route.plan->is_decode ? 1e-2 : 2.5e-2);
  EXPECT_LT(own.error, own.error_limit);
  if (offers_decode({.device = device})) {
    EXPECT_TRUE(harness.record({.kernel = Kernel::kHopper}).verify().passed());
  }
  EXPECT_LT(harness.record({.kernel = Kernel::kCublasLt}).verify().error, 8e-3);

  // The gate's scales are of the right shape and size for up.
  Chain wrong = block.chain(block.weight_sets(40) - 1, 40);
  wrong.layers().front().scales = wrong.layers().front().gate_scales;
  EXPECT_GT(SpotCheck(device, wrong).error(), SpotCheck(device, wrong).limit());
}

INSTANTIATE_TEST_SUITE_P(, QuantizedRun,
                         testing::Values(Recipe::kFp8Tensor, Recipe::kFp8Row, Recipe::kFp8Block,
                                         Recipe::kMxfp8),
                         [](const auto& test) { return std::string(name(test.param)); });

TEST(Harness, ChecksEveryGroupOfALaunch) {
  const std::vector<ChainShape> shapes{{16, 1, {LayerShape{64, 32}}}, {24, 1, {LayerShape{8, 40}}}};
  Operation operation = random_groups(default_device(), DType::kBFloat16, shapes);
  EXPECT_TRUE(Harness(operation).record({}).verify().passed());
  for (const std::size_t first : {0, 16 * 32}) {
    Candidate spoilt = Harness(operation).record({});
    spoilt.replay = [&, replay = spoilt.replay](double duration_us) {
      const double time_us = replay(duration_us);
      operation.operands.output.upload(&kNanBits, sizeof(kNanBits), first * kElementBytes);
      return time_us;
    };
    EXPECT_FALSE(spoilt.verify().passed()) << first;
  }
}

TEST(SpotCheck, AllowsForALargeActivationThatLiesOnATie) {
  // The first layer passes on 448 and `second`; E4M3 has 384 and 416, with their tie at 400.
  const auto limit_with = [](float second) {
    const auto x = bf16({448});
    const std::vector<std::uint8_t> ones{0x38, 0x38};
    const std::vector<float> scales{1, second / 448};
    const Layer first{
        .weight = {ones.data(), 2, 1},
        .scales = WeightScales{{Recipe::kFp8Row, Fp8Format::kE4M3, scales.data(), 1, 1, 0}}};
    const Layer last{.weight = {ones.data(), 1, 2}, .scales = first.scales};
    const Chain chain{.operation = "test",
                      .x = {x.data(), 1, 1},
                      .layer_storage = {first, last},
                      .layer_count = 2,
                      .out = {nullptr, 1, 1}};
    return SpotCheck(Device::cpu(), chain).limit();
  };
  EXPECT_DOUBLE_EQ(limit_with(390), 2e-2);
  EXPECT_NEAR(limit_with(400), 8e-3 + 32.0 / (448 + 384), 1e-6);
}

}  // namespace
}  // namespace tilepipe
