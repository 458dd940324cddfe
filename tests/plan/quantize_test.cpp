// What only the C++ interface can get wrong. The numbers are tested through Python.
#include "tilepipe/quantize.hpp"

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <string>

#include "core/fp8.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

class Quantize : public testing::Test {
 protected:
  void expect_refusal(const std::function<void(QuantizeArguments&)>& change,
                      const std::string& words) {
    QuantizeArguments changed = arguments;
    change(changed);
    try {
      quantize(changed, {});
      ADD_FAILURE() << "not refused: " << words;
    } catch (const InvalidArgument& error) {
      EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
    }
    EXPECT_EQ(bytes, decltype(bytes){});
  }

  std::array<float, 6> source{448, 17, -19, 0, 1, -224};
  std::array<std::uint8_t, 6> bytes{};
  std::array<float, 2> scales{};
  QuantizeArguments arguments{
      .type = WideType::kFloat32,
      .source = {source.data(), 1, 2, 3},
      .out = {{bytes.data(), 1, 2, 3}, {Recipe::kFp8Row, Fp8Format::kE4M3, scales.data()}}};
};

TEST_F(Quantize, RoundsEachRowByItsOwnScale) {
  quantize(arguments, {});
  EXPECT_EQ(scales, (std::array{1.0F, 0.5F}));
  EXPECT_EQ(bytes, (std::array<std::uint8_t, 6>{0x7E, 0x58, 0xDA, 0x00, 0x40, 0xFE}));
  dequantize({.bytes = arguments.out.bytes,
              .scales = arguments.out.scales,
              .out = {source.data(), 1, 2, 3}},
             {});
  EXPECT_EQ(source, (std::array<float, 6>{448, 16, -20, 0, 1, -224}));
}

// A scale that was chosen for the values never leaves one this large, but a fixed scale may.
TEST(Fp8, SaturatesWhereAPlainCastGivesNanOrInfinity) {
  for (const float value : {464.0F, 465.0F, 480.0F, 1000.0F, 3e38F}) {
    EXPECT_EQ(fp8::encode(Fp8Format::kE4M3, value), 0x7E) << value;
    EXPECT_EQ(fp8::encode(Fp8Format::kE5M2, -value * 256), 0xFB) << value;
  }
}

TEST_F(Quantize, RefusesBadViewsBeforeItWrites) {
  expect_refusal([](auto& call) { call.source.rows = -1; }, "sizes must be from 0");
  expect_refusal([](auto& call) { call.source.row_stride = -3; }, "must not be negative");
  expect_refusal([](auto& call) { call.source.row_stride = INT64_MAX; }, "overflow");
  expect_refusal([](auto& call) { call.out.bytes.columns = 2; }, "must be [1, 2, 3]");
  expect_refusal([](auto& call) { call.out.bytes.row_stride = 2; }, "overlap itself");
  expect_refusal([](auto& call) { call.out.scales.row_stride = 0; }, "overlap itself");
  expect_refusal([](auto& call) { call.out.scales.data = nullptr; }, "not null");
  expect_refusal([&](auto& call) { call.out.scales.data = &source[5]; }, "overlaps source");
  expect_refusal([](auto& call) { call.out.scales.recipe = Recipe{99}; }, "recipe 99");
  expect_refusal([](auto& call) { call.type = WideType{9}; }, "type 9");
  expect_refusal([](auto& call) { call.transposed = call.out; }, "must be mxfp8");
  expect_refusal(
      [](auto& call) {
        call.out.scales.recipe = Recipe::kMxfp8;
        call.transposed = call.out;
      },
      "must be [1, 3, 2]");
  EXPECT_THROW(quantize(arguments, {.device = Device::cuda(1000)}), InvalidArgument);
}

}  // namespace
}  // namespace tilepipe
