// What must hold for every row of the tables of formats and activations, a new one too.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "core/activation.hpp"
#include "core/formats.hpp"
#include "tilepipe/errors.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe {
namespace {

ValueAndSlope backward(Activation activation, float x) {
  return visit_activation(
      activation, [&](auto constant) { return ActivationFunction<constant.value>::backward(x); });
}

TEST(Tables, NamesAreParsedBack) {
  for (const Recipe each : kRecipes) EXPECT_EQ(parse_recipe(name(each)), each);
  for (const Activation each : kActivations) EXPECT_EQ(parse_activation(name(each)), each);
}

TEST(Tables, TheFirstActivationPastTheEndIsRefused) {
  MlpArguments call{.activation = kActivations.back()};
  EXPECT_NO_THROW(workspace_size(call, {}));
  call.activation = static_cast<Activation>(kActivations.size());
  EXPECT_THROW(workspace_size(call, {}), InvalidArgument);
}

TEST(Tables, EachActivationKeepsNanAndHasItsOwnDerivative) {
  constexpr float kStep = 1.0F / 64;
  for (const Activation each : kActivations) {
    SCOPED_TRACE(name(each));
    EXPECT_TRUE(std::isnan(activate(each, std::numeric_limits<float>::quiet_NaN())));
    for (int eighths = -63; eighths < 64; eighths += 2) {  // Never at a kink.
      const float x = static_cast<float>(eighths) / 8;
      const float rise = activate(each, x + kStep) - activate(each, x - kStep);
      EXPECT_NEAR(backward(each, x).value, activate(each, x), 1e-5) << x;
      EXPECT_NEAR(backward(each, x).slope, rise / (2 * kStep), 1e-3) << x;
    }
  }
}

// Neighbouring blocks differ by more than a code's range, so a scale that strays spoils a block.
TEST(Tables, EachFormatScalesItsOwnBlocks) {
  constexpr int kRows = 131;
  constexpr int kColumns = 262;
  std::mt19937 random(0);
  std::uniform_real_distribution<float> mantissa(1, 2);
  for (const Recipe recipe : kRecipes) {
    const FormatTraits format = traits(recipe);
    std::vector<float> source;
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kColumns; ++column) {
        const bool is_large = (row / format.block_rows + column / format.block_columns) % 2 != 0;
        source.push_back(mantissa(random) * (is_large ? (format.bits == 8 ? 0x1p24F : 0x1p8F) : 1));
      }
    }
    const ScaleGrid grid = scale_grid(recipe, kRows, kColumns);
    std::vector<std::uint8_t> bytes(source.size(), 0xFF);
    std::vector<float> scales(grid.rows * grid.columns, NAN);
    std::vector<float> back(source.size(), NAN);
    float global_scale = NAN;
    const Quantized out{{bytes.data(), 1, kRows, kColumns / format.values_per_byte()},
                        {.recipe = recipe,
                         .data = scales.data(),
                         .secondary = {format.has_global_scale ? &global_scale : nullptr}}};
    quantize({WideType::kFloat32, {source.data(), 1, kRows, kColumns}, out}, {});
    dequantize({out.bytes, out.scales, WideType::kFloat32, {back.data(), 1, kRows, kColumns}}, {});
    for (std::size_t i = 0; i < source.size(); ++i)
      ASSERT_NEAR(back[i] / source[i], 1, format.bits == 8 ? 1.0 / 16 : 1.0 / 4)
          << format.name << " at " << i;
  }
}

}  // namespace
}  // namespace tilepipe
