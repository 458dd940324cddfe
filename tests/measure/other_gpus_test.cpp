// Which route a call takes on each kind of GPU. The cards are made up, and nothing runs on them.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <functional>
#include <string>

#include "backend/cuda/backend.hpp"
#include "measure/random_block.hpp"
#include "plan/checker.hpp"
#include "plan/planner.hpp"
#include "program/first_use_check.hpp"
#include "program/prepared_call.hpp"
#include "runtime/tuning_cache.hpp"
#include "tilepipe/tilepipe.hpp"

namespace tilepipe {

const gpu::Properties& gpu::properties(int ordinal) {
  static const std::array<Properties, 6> cards{{{"A100", 108, 80},
                                                {"RTX 4090", 128, 89},
                                                {"B200", 148, 100},
                                                {"RTX 5090", 170, 120},
                                                {"H100", 132, 90},
                                                {"T4", 40, 75}}};
  return cards.at(ordinal);
}

Residency gpu::decode_residency(int /*ordinal*/) {
  return {132, 66, 30};
}

namespace {

constexpr std::array kOtherGpus{0, 1, 2, 3};
constexpr int kH100 = 4;
constexpr int kT4 = 5;

class Routes : public testing::Test {
 protected:
  /// With no folder, winners stay in memory.
  static void SetUpTestSuite() {
    for (const char* name : {"TILEPIPE_CACHE_DIR", "XDG_CACHE_HOME", "HOME", "TILEPIPE_PORTABLE"})
      unsetenv(name);
  }

  static Execution on(int ordinal, const Options& options = {}) {
    return {.device = Device::cuda(ordinal), .options = options};
  }

  [[nodiscard]] Experts random_routing() const {
    MoeArguments arguments = expert_data.arguments;
    const Choices choices = expert_data.routing.choices();
    arguments.expert_ids = choices.ids;
    arguments.expert_weights = choices.weights;
    arguments.has_fp32_weights = true;
    arguments.out = block.chain(0, 40).out;
    return make_experts(arguments);
  }

  ChainShape shape = mlp_shape(40, 64, 128, Activation::kSilu, /*gated=*/true);
  RandomBlock block{Device::cpu(), {.shape = shape}};
  RandomBlock product{Device::cpu(), {.shape = {40, 1, {LayerShape{64, 128}}}}};
  std::vector<Chain> groups{product.chain(0, 40)};
  ExpertData expert_data =
      random_experts(Device::cpu(), {.shape = shape, .experts = 4, .top_k = 2});
  Experts experts = random_routing();
  Chain dense = block.chain(0, 40);
};

TEST_F(Routes, DenseBlocksTakeCublasLtUnlessOurKernelIsAskedFor) {
  const Chain chain = block.chain(0, 40);
  for (const int card : kOtherGpus) {
    EXPECT_EQ(route_of(chain, on(card)).backend, "cublaslt");
    EXPECT_EQ(route_of(chain, on(card, {.scheduler = Scheduler::kStatic})).backend, "portable");
    const Route asked = route_of(chain, on(card, {.kernel = Kernel::kPortable}));
    EXPECT_EQ(asked.backend, "portable");
    EXPECT_EQ(asked.plan, choose_plan(shape_of(chain),
                                      {kPortableSpec, machine_for(""), gpu::properties(card).sms}));
  }
  EXPECT_EQ(route_of(chain, on(kH100)).backend, "decode");
  EXPECT_EQ(route_of(chain, on(kH100, {.kernel = Kernel::kHopper})).backend, "hopper");
  EXPECT_EQ(route_of(chain, on(kH100, {.kernel = Kernel::kPortable})).backend, "portable");
}

TEST_F(Routes, AWinningPlanMovesOnlyItsOwnProblemToThePortableKernel) {
  const Chain chain = block.chain(0, 33);
  const std::size_t untuned_bytes = workspace_size(chain, on(0));
  const Plan winner{1, 2, {StagePlan{.tile_width = 48}, StagePlan{.tile_width = 16}}};
  process_cache().save(gpu::properties(0), chain.dtype, shape_of(chain), winner);

  const Route tuned = route_of(chain, on(0));
  EXPECT_EQ(tuned.backend, "portable");
  EXPECT_EQ(tuned.plan, winner);
  EXPECT_EQ(route_of(chain, on(0, {.kernel = Kernel::kCublasLt})).backend, "cublaslt");
  EXPECT_EQ(route_of(chain, on(1)).backend, "cublaslt");
  const Chain shorter = block.chain(0, 32);
  EXPECT_EQ(route_of(shorter, on(0)).backend, "cublaslt");
  EXPECT_EQ(workspace_size(chain, on(0)), untuned_bytes) << "it must serve fewer tokens too";
}

TEST_F(Routes, AWinOfCublasLtDoesNotOverruleANamedKernel) {
  const Chain chain = block.chain(0, 34);
  process_cache().save(gpu::properties(0), chain.dtype, shape_of(chain), gpu::CublasLtChoice{1});
  EXPECT_TRUE(route_of(chain, on(0)).tuned);
  EXPECT_EQ(route_of(chain, on(0, {.kernel = Kernel::kPortable})).backend, "portable");
}

TEST_F(Routes, ExpertsAndGroupsTakeThePortableKernel) {
  for (const int card : kOtherGpus) {
    for (const Route& route : {route_of(experts, on(card)), route_of(groups, on(card))}) {
      EXPECT_EQ(route.backend, "portable");
      EXPECT_EQ(route.plan.value().cluster_size, 1);
    }
    EXPECT_EQ(route_of(groups, on(card, {.kernel = Kernel::kCublasLt})).backend, "cublaslt");
  }
  EXPECT_EQ(route_of(experts, on(kH100)).backend, "hopper");
  EXPECT_EQ(route_of(groups, on(kH100)).backend, "hopper");
}

TEST_F(Routes, AKernelThatTheGpuLacksIsRefused) {
  for (const Execution& execution :
       {on(2, {.kernel = Kernel::kHopper}), on(kT4, {.kernel = Kernel::kPortable})}) {
    EXPECT_THROW(route_of(dense, execution), InvalidArgument);
    EXPECT_THROW(route_of(experts, execution), InvalidArgument);
    EXPECT_THROW(route_of(groups, execution), InvalidArgument);
  }
}

TEST_F(Routes, AGpuBeforeAmpereIsRefusedOnEveryRoute) {
  const auto expect_refusal = [](const std::function<void()>& call) {
    try {
      call();
      ADD_FAILURE() << "not refused";
    } catch (const InvalidArgument& error) {
      EXPECT_NE(std::string(error.what()).find("T4 has compute capability 7.5"), std::string::npos)
          << error.what();
    }
  };
  for (const Kernel kernel : {Kernel::kAuto, Kernel::kCublasLt}) {
    expect_refusal([&] { workspace_size(dense, on(kT4, {.kernel = kernel})); });
    expect_refusal([&] { workspace_size(groups, on(kT4, {.kernel = kernel})); });
  }
  expect_refusal([&] { workspace_size(experts, on(kT4)); });
  expect_refusal([] { quantize({}, on(kT4)); });
  expect_refusal([] { dequantize({}, on(kT4)); });
}

TEST(PortablePlans, AreSoundForAnyShapeAndGpu) {
  for (const int tokens : {1, 17, 65, 300}) {
    for (const int sms : {1, 20, 170}) {
      ChainShape shape = mlp_shape(tokens, 520, 1096, Activation::kSilu, /*gated=*/tokens > 1);
      shape.layer_storage[0].transposed = sms == 20;
      const PlanTarget target{kPortableSpec, machine_for(""), sms};
      const std::vector<Plan> plans = ranked_plans(shape, target, 6);
      EXPECT_EQ(plans.size(), 6);
      EXPECT_EQ(plans.front(), choose_plan(shape, target));
      for (const Plan& plan : plans) EXPECT_EQ(check_plan(plan, shape), std::nullopt);
    }
  }
}

TEST(FirstUseCheck, PassesRightResultsAndFailsALostTile) {
  EXPECT_LT(first_use_error(Device::cpu(), {}), 5e-3);
  EXPECT_FALSE(first_use_error(Device::cpu(), {.timeout_s = 0.01, .on_timeout = OnTimeout::kNan},
                               Probe{.dropped_ticket = 0}) < 1);
  EXPECT_THROW(check(), TimeoutError);
}

}  // namespace
}  // namespace tilepipe
