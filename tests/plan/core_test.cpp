// The arithmetic under schedules and validation, against plain division and brute force.
#include <gtest/gtest.h>

#include <array>
#include <bitset>
#include <limits>
#include <vector>

#include "core/passes.hpp"
#include "core/view.hpp"
#include "program/staging.hpp"
#include "random_plans.hpp"

namespace tilepipe {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();

TEST(Divisor, MatchesPlainDivisionForSmallValues) {
  for (int value = 1; value <= 300; ++value) {
    for (int dividend = 0; dividend <= 2000; ++dividend) {
      ASSERT_EQ(dividend / Divisor{value}, dividend / value) << dividend << " / " << value;
    }
  }
}

TEST(Divisor, MatchesPlainDivisionAroundMultiplesOfAnySize) {
  Draw draw(0);
  for (int round = 0; round < 200'000; ++round) {
    const int most = kLargest >> draw.between(0, 30);
    const int value = draw.one_of({draw.between(1, most), most, most / 2 + 1});
    const int multiple = value * draw.one_of({draw.between(1, kLargest / value), kLargest / value});
    for (const int dividend : {0, multiple - 1, multiple, draw.between(0, kLargest), kLargest}) {
      ASSERT_EQ(dividend / Divisor{value}, dividend / value) << dividend << " / " << value;
    }
  }
}

constexpr int kElements = 256;
const std::array<std::uint16_t, kElements> kMemory{};

ConstMatrix random_view(Draw& draw) {
  return {&kMemory[draw.between(0, 30)], draw.between(0, 5), draw.between(0, 5),
          draw.between(0, 16), draw.one_of({1, 2, draw.between(0, 16)})};
}

std::vector<std::int64_t> offsets_of(const ConstMatrix& view) {
  const std::int64_t first = static_cast<const std::uint16_t*>(view.data) - kMemory.data();
  std::vector<std::int64_t> offsets;
  for (std::int64_t row = 0; row < view.rows; ++row) {
    for (std::int64_t column = 0; column < view.columns; ++column) {
      offsets.push_back(first + row * view.row_stride + column * view.column_stride);
    }
  }
  return offsets;
}

std::bitset<kElements> elements_of(const ConstMatrix& view) {
  std::bitset<kElements> elements;
  for (const std::int64_t offset : offsets_of(view)) elements.set(offset);
  return elements;
}

TEST(View, OverlapsItselfExactlyWhenAnElementRepeats) {
  Draw draw(0);
  for (int round = 0; round < 50'000; ++round) {
    const ConstMatrix view = random_view(draw);
    ASSERT_EQ(overlaps_itself(view), elements_of(view).count() < offsets_of(view).size()) << round;
  }
}

TEST(View, MayOverlapMissesNoSharedElement) {
  Draw draw(0);
  for (int round = 0; round < 200'000; ++round) {
    const ConstMatrix a = random_view(draw);
    const ConstMatrix b = random_view(draw);
    ASSERT_TRUE(may_overlap(a, b) || (elements_of(a) & elements_of(b)).none()) << round;
  }
}

TEST(View, MayOverlapIsExactForRectanglesOfOneMatrix) {
  constexpr int kSide = 9;
  Draw draw(0);
  const auto random_rectangle = [&] {
    const int row = draw.between(0, kSide - 1);
    const int column = draw.between(0, kSide - 1);
    const ConstMatrix view{&kMemory[row * kSide + column], draw.between(0, kSide - row),
                           draw.between(0, kSide - column), kSide};
    return draw.one_in(2) ? view : view.transposed();
  };
  for (int round = 0; round < 50'000; ++round) {
    const ConstMatrix a = random_rectangle();
    const ConstMatrix b = random_rectangle();
    ASSERT_EQ(may_overlap(a, b), (elements_of(a) & elements_of(b)).any()) << round;
  }
}

TEST(View, IsTheSameExactlyWhenItNamesTheSameElementsInOrder) {
  Draw draw(0);
  for (int round = 0; round < 50'000; ++round) {
    const ConstMatrix a = random_view(draw);
    if (is_empty(a)) continue;
    ConstMatrix b = a;
    if (draw.one_in(4)) b.data = random_view(draw).data;
    if (draw.one_in(2)) b.row_stride = draw.between(0, 16);
    if (draw.one_in(2)) b.column_stride = draw.between(0, 16);
    ASSERT_EQ(is_same_view(a, b), offsets_of(a) == offsets_of(b)) << round;
  }
}

TEST(Staging, TheNormReadsInPlaceOnlyRowsOfWhole16Bytes) {
  alignas(16) static std::array<std::uint16_t, 128> memory;
  for (const std::int64_t hidden : {96, 100}) {
    const ConstMatrix weight{memory.data(), hidden, hidden, 104};
    const Chain chain{.operation = "mlp",
                      .x = {memory.data(), 1, hidden, 104},
                      .layer_storage = {Layer{weight}, Layer{weight}},
                      .layer_count = 2,
                      .out = {nullptr, 1, hidden, 104},
                      .norm = Norm{{memory.data(), hidden}}};
    Arena arena;
    const RowNorm norm = stage_operands(chain, arena).norm.value();
    EXPECT_EQ(norm.source.data == memory.data(), hidden == 96);
    EXPECT_EQ(norm.weight == memory.data(), hidden == 96);
  }
}

}  // namespace
}  // namespace tilepipe
