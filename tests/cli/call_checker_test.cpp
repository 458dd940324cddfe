// The self-test's checks pass a right block, and catch each kind of fault that they are there for.
#include "call_checker.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "core/number_format.hpp"
#include "measure/reference.hpp"

namespace tilepipe::cli {
namespace {

constexpr std::int64_t kWidth = 24;

std::uint16_t& bits_at(const Matrix& out, std::int64_t row, std::int64_t column) {
  return static_cast<std::uint16_t*>(out.data)[row * out.row_stride + column];
}

auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<WrongResult>(testing::HasSubstr(text));
}

class CheckedCalls : public testing::Test {
 protected:
  void compute(const ParallelCall& call) const {
    Chain chain = checker.chain();
    chain.x = call.x;
    chain.residual = call.residual;
    std::ranges::transform(reference(chain), static_cast<std::uint16_t*>(call.out.data),
                           [](float value) { return from_float(DType::kBFloat16, value); });
  }

  /// Checks calls of which the last is `faulty`.
  auto ending_in(const Subject& faulty) {
    return [=, this] {
      std::size_t calls = 0;
      checker.check_calls(
          [&](const ParallelCall& call) { ++calls == windows.size() ? faulty(call) : right(call); },
          windows);
    };
  }

  CallChecker checker{Device::cpu(),
                      {.shape = mlp_shape(300, kWidth, 16, Activation::kSilu, true),
                       .biased = true,
                       .residual = true}};
  std::vector<Window> windows{{0, 300}, {5, 0}, {250, 300}, {0, 300}};
  Subject right = [this](const ParallelCall& call) { compute(call); };
};

TEST_F(CheckedCalls, ARightBlockPassesWithTheErrorOfItsRounding) {
  const auto rounding = testing::AllOf(testing::Gt(1e-3), testing::Lt(3e-3));
  EXPECT_THAT(checker.check_calls(right, windows), rounding);
  EXPECT_THAT(checker.check_replays(right, windows, 2), rounding);
  EXPECT_THAT(checker.check_in_place(right, windows), rounding);
}

TEST_F(CheckedCalls, FindsRowsThatWereNeverWritten) {
  EXPECT_THAT(ending_in([&](ParallelCall call) {
                call.x.rows = 256;
                compute(call);
              }),
              fails_with("1056 elements in rows 256 to 299 and columns 0 to 23; 1056 were never"));
}

TEST_F(CheckedCalls, FindsAStaleInput) {
  ConstMatrix first;
  const Subject stale = [&](ParallelCall call) {
    if (first.data == nullptr) first = call.x;
    call.x.data = first.data;
    compute(call);
  };
  EXPECT_THAT([&] { checker.check_calls(stale, windows); },
              fails_with("call 2 of 4, with 300 tokens"));
}

TEST_F(CheckedCalls, FindsOneBitThatChangesBetweenCalls) {
  EXPECT_THAT(ending_in([&](const ParallelCall& call) {
                compute(call);
                bits_at(call.out, 130, 7) ^= 1;
              }),
              fails_with("call 0 on the same input: 1 elements in rows 130 to 130 and columns 7"));
}

TEST_F(CheckedCalls, FindsAWritePastTheOutput) {
  EXPECT_THAT(ending_in([&](const ParallelCall& call) {
                compute(call);
                bits_at(call.out, call.out.rows, 0) = 0;
              }),
              fails_with("past its output"));
}

TEST_F(CheckedCalls, FindsAnOutputThatIsWrittenBeforeTheInputIsRead) {
  const Subject hasty = [&](const ParallelCall& call) {
    std::fill_n(&bits_at(call.out, 0, 0), call.out.rows * kWidth, 0);
    compute(call);
  };
  EXPECT_NO_THROW(checker.check_calls(hasty, windows));
  EXPECT_THAT([&] { checker.check_in_place(hasty, windows); }, fails_with("over the limit"));
}

TEST_F(CheckedCalls, FindsAReplayThatKeepsItsFirstResult) {
  std::vector<std::uint16_t> kept;
  const Subject frozen = [&](const ParallelCall& call) {
    if (kept.empty()) {
      compute(call);
      kept.assign(&bits_at(call.out, 0, 0), &bits_at(call.out, call.out.rows, 0));
    }
    std::ranges::copy(kept, &bits_at(call.out, 0, 0));
  };
  windows.resize(1);
  EXPECT_NO_THROW(checker.check_replays(frozen, windows, 0));
  EXPECT_THAT([&] { checker.check_replays(frozen, windows, 1); }, fails_with("over the limit"));
}

}  // namespace
}  // namespace tilepipe::cli
