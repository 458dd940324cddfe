// The public tune(), and on a GPU the real routes that it chooses between.
#include "tilepipe/tune.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <random>

#include "measure/harness.hpp"
#include "program/prepared_call.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Keeps the tests out of the user's own cache. The folder is made only if a winner is saved.
class PrivateCache : public testing::Environment {
  void SetUp() override { setenv("TILEPIPE_CACHE_DIR", folder_.c_str(), 1); }
  void TearDown() override { fs::remove_all(folder_); }

  fs::path folder_ =
      fs::temp_directory_path() / ("tilepipe-" + std::to_string(std::random_device()()));
};

[[maybe_unused]] const auto* const kPrivateCache =
    testing::AddGlobalTestEnvironment(new PrivateCache);

MlpArguments arguments_of(const Chain& chain) {
  const Layer& first = chain.layers().front();
  return {.x = chain.x,
          .up = first.weight,
          .down = chain.layers().back().weight,
          .activation = first.activation,
          .gate = first.gate,
          .out = chain.out};
}

TEST(Tune, RefusesWhatCannotBeTuned) {
  const RandomBlock block(Device::cpu(), {.shape = mlp_shape(4, 8, 8, Activation::kRelu, false)});
  const auto attempt = [&](std::int64_t tokens, const Options& options, double budget_s = 1) {
    return
        [=, &block] { tune(arguments_of(block.chain(0, tokens)), {.options = options}, budget_s); };
  };
  const auto refused = [](const char* text) {
    return ThrowsMessage<InvalidArgument>(HasSubstr(text));
  };
  EXPECT_THAT(attempt(4, {}), refused("the device is the CPU"));
  EXPECT_THAT(attempt(0, {}), refused("takes 0 tokens"));
  EXPECT_THAT(attempt(4, {.max_sms = 8}), refused("max_sms is 8"));
  EXPECT_THAT(attempt(4, {.pipelined = false}), refused("pipelined is false"));
  EXPECT_THAT(attempt(4, {}, 0), refused("budget_s is 0"));
  EXPECT_THAT(attempt(4, {}, NAN), refused("budget_s is nan"));
}

class OnGpu : public testing::Test {
  void SetUp() override {
    if (gpu::count() == 0) GTEST_SKIP() << gpu::why_unavailable();
  }
};

TEST_F(OnGpu, TuningTakesEffectAtOnceAndLeavesTheOutputAlone) {
  const Execution execution{.device = Device::cuda()};
  RandomBlock block(execution.device, {.shape = mlp_shape(24, 512, 1024, Activation::kSilu, true)});
  const Chain chain = block.chain(0, 24);
  block.poison_output();
  EXPECT_FALSE(route_of(chain, execution).tuned);

  const TuneReport report = tune(arguments_of(chain), execution, 1);
  EXPECT_THAT(report.rejected, testing::IsEmpty());
  EXPECT_LE(report.tuned_us, report.untuned_us);
  EXPECT_TRUE(fs::exists(report.cache_file)) << report.cache_error;
  EXPECT_TRUE(route_of(chain, execution).tuned);
  EXPECT_EQ(route_of(chain, execution).backend, report.backend);
  EXPECT_TRUE(std::isnan(SpotCheck(execution.device, chain).error()));
}

TEST_F(OnGpu, EveryCublasLtCandidateIsRight) {
  for (int variant = 0; variant < 16; ++variant) {
    const bool gated = (variant & 1) != 0;
    const int odd = (variant & 2) != 0 ? 3 : 0;
    BlockSpec spec{.dtype = variant % 3 == 0 ? DType::kFloat16 : DType::kBFloat16,
                   .shape = mlp_shape(1 + 9 * variant, 256 + odd, 2048 + odd,
                                      gated ? Activation::kSilu : Activation::kGeluTanh, gated),
                   .biased = (variant & 4) != 0,
                   .residual = (variant & 4) != 0};
    spec.shape.layer_storage[0].transposed = (variant & 8) != 0;
    Harness harness(random_operation(Device::cuda(), spec));
    for (int rank = 0; rank < gpu::kCublasLtCandidates; ++rank) {
      EXPECT_LT(harness.record_choice({}, gpu::CublasLtChoice{rank, rank}).verify().error, 8e-3)
          << "variant " << variant << ", candidate " << rank;
    }
  }
}

}  // namespace
}  // namespace tilepipe
