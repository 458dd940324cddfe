// What only the C++ interface can get wrong about a weight's scales.
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "tilepipe/errors.hpp"
#include "tilepipe/experts.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe {
namespace {

class QuantizedWeight : public testing::Test {
 protected:
  static void expect_refusal(const std::function<void()>& call, const std::string& words) {
    try {
      call();
      ADD_FAILURE() << "not refused: " << words;
    } catch (const InvalidArgument& error) {
      EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
    }
  }

  void expect_mlp_refusal(const std::function<void(MlpArguments&)>& change,
                          const std::string& words) {
    MlpArguments changed = arguments;
    change(changed);
    expect_refusal([&] { workspace_size(changed, {}); }, words);
  }

  std::array<std::uint16_t, 2> x{0x40E0, 0x3F80};                   // 7 and 1
  std::array<std::uint8_t, 5> bytes{0xFF, 0x00, 0x38, 0x38, 0x00};  // NaN, then a swap
  std::array<float, 2> row_scales{1, 1};
  std::array<std::uint16_t, 2> out{};
  ConstMatrix weight{&bytes[1], 2, 2};  // Bytes may start at an odd address.
  ConstScales scales{Recipe::kFp8Row, Fp8Format::kE4M3, row_scales.data()};
  MlpArguments arguments{.x = {x.data(), 1, 2},
                         .up = weight,
                         .down = weight,
                         .out = {out.data(), 1, 2},
                         .up_scales = scales,
                         .down_scales = scales};
  alignas(16) std::array<std::byte, 8192> workspace{};
};

TEST_F(QuantizedWeight, IsAViewOfBytes) {
  const float half = 0.5F;
  arguments.up_scales = {Recipe::kFp8Tensor, Fp8Format::kE4M3, &half};
  row_scales = {2, 8};
  mlp(arguments, {.workspace = {workspace.data(), workspace.size()}});
  EXPECT_EQ(out, (std::array<std::uint16_t, 2>{0x40E0, 0x4080}));  // 7 and 4
}

/// Each block of 32 in each row of each matrix has a scale of its own: 1, 2, 4 and so on.
TEST_F(QuantizedWeight, ScalesAreDenseUnlessTheyHaveStrides) {
  const std::vector<std::uint8_t> ones(256, 0x38);
  const std::array<std::uint8_t, 8> powers{127, 128, 129, 130, 131, 132, 133, 134};
  const ConstScales dense{Recipe::kMxfp8, Fp8Format::kE4M3, powers.data()};
  std::array<std::uint16_t, 64> first_only{0x3F80};
  const std::array<std::uint16_t, 8> identities{0x3F80, 0, 0, 0x3F80, 0x3F80, 0, 0, 0x3F80};
  std::vector<std::byte> room(1 << 20);
  const Execution execution{.workspace = {room.data(), room.size()}};
  const ConstMatrix input{first_only.data(), 1, 64};
  const ConstMatrix up{ones.data(), 2, 64};
  const std::optional<ConstScales> given = dense;
  const auto take_output = [&] { return std::exchange(out, {0xFFFF, 0xFFFF}); };
  constexpr std::array<std::uint16_t, 2> kOneAndFour{0x3F80, 0x4080};

  mlp({.x = input,
       .up = up,
       .down = {identities.data(), 2, 2},
       .out = arguments.out,
       .up_scales = dense},
      execution);
  EXPECT_EQ(take_output(), kOneAndFour);
  chain({.x = input, .weights = {&up, 1}, .out = arguments.out, .scales = {&given, 1}}, execution);
  EXPECT_EQ(take_output(), kOneAndFour);
  grouped_gemm({DType::kBFloat16, {&input, 1}, {&up, 1}, {&arguments.out, 1}, {&given, 1}},
               execution);
  EXPECT_EQ(take_output(), kOneAndFour);

  const std::int32_t second_expert = 1;
  moe({.x = input,
       .gate_up = {ones.data(), 2, 2, 64},
       .down = {identities.data(), 2, 2, 2},
       .expert_ids = {&second_expert, 1, 1},
       .expert_weights = {identities.data(), 1, 1},
       .activation = Activation::kIdentity,
       .gated = false,
       .out = arguments.out,
       .gate_up_scales = dense},
      execution);
  EXPECT_EQ(take_output(), (std::array<std::uint16_t, 2>{0x4180, 0x4280}));  // 16 and 64

  std::array<float, 256> values{};
  dequantize({.bytes = {ones.data(), 2, 2, 64}, .scales = dense, .out = {values.data(), 2, 2, 64}},
             {});
  for (std::size_t block = 0; block < 8; ++block) EXPECT_EQ(values[32 * block], 1 << block);
  std::array<std::uint8_t, 256> again{};
  std::array<std::uint8_t, 8> written{};
  quantize({.type = WideType::kFloat32,
            .source = {values.data(), 2, 2, 64},
            .out = {{again.data(), 2, 2, 64}, {Recipe::kMxfp8, Fp8Format::kE4M3, written.data()}}},
           {});
  for (int block = 0; block < 8; ++block) EXPECT_EQ(written[block], written[0] + block);
}

TEST_F(QuantizedWeight, IsRefusedWithBadScales) {
  expect_mlp_refusal([](auto& call) { call.up_scales->data = nullptr; }, "up's scales starts at");
  expect_mlp_refusal([&](auto& call) { call.up_scales->data = &workspace[2]; }, "aligned to 4");
  expect_mlp_refusal([](auto& call) { call.down_scales->row_stride = -1; }, "not be negative");
  expect_mlp_refusal([](auto& call) { call.down_scales->row_stride = INT64_MAX; }, "overflow");
  expect_mlp_refusal([](auto& call) { call.up_scales->recipe = Recipe{99}; }, "recipe 99");
  expect_mlp_refusal([](auto& call) { call.up_scales->format = Fp8Format{9}; }, "format 9");
  expect_mlp_refusal([&](auto& call) { call.gate_scales = scales; }, "needs a gate");
  expect_mlp_refusal([](auto& call) { call.up_scales.reset(); }, "an even address");
}

TEST_F(QuantizedWeight, NeedsScalesForEachWeightOrForNone) {
  const std::array weights{weight, weight};
  const std::array one{std::optional(scales)};
  const ChainArguments call{
      .x = arguments.x, .weights = weights, .out = arguments.out, .scales = one};
  expect_refusal([&] { workspace_size(call, {}); }, "scales has 1 entries");
}

TEST_F(QuantizedWeight, IsRefusedIfExpertsScalesStepBackwards) {
  scales.matrix_stride = -1;
  const ConstMatrices experts{weight.data, 2, 2, 2, 0};
  const MoeArguments call{.x = arguments.x,
                          .gate_up = experts,
                          .down = experts,
                          .out = arguments.out,
                          .gate_up_scales = scales};
  expect_refusal([&] { workspace_size(call, {}); }, "gate_up's scales has strides");
}

}  // namespace
}  // namespace tilepipe
