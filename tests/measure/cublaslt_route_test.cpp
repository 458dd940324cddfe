// Which products the cuBLASLt route asks for, and that together they compute the chain.
#include "backend/cuda/cublaslt_route.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "host_gpu.hpp"
#include "measure/random_block.hpp"
#include "measure/reference.hpp"

namespace tilepipe::gpu {
namespace {

using Ranks = std::vector<int>;

/// Runs the chain in a dirty, misaligned workspace, checks it, and returns what was launched.
HostGpu launches_of(const Chain& chain, const CublasLtChoice& choice = {}, bool epilogues = true,
                    const Options& options = {}) {
  constexpr unsigned char kDirt = 0xFF;
  const std::size_t bytes = cublaslt_workspace_size(chain);
  Buffer workspace(Device::cpu(), bytes + 512);
  workspace.fill(kDirt);
  auto* start = static_cast<unsigned char*>(workspace.data()) + 2;
  const SpotCheck check(Device::cpu(), chain);

  host_gpu() = {.has_epilogues = epilogues};
  run_cublaslt(chain, {Device::cuda(), nullptr, {start, bytes}, options}, choice);
  EXPECT_LT(check.error(), 8e-3);
  EXPECT_EQ(start[bytes], kDirt);
  return host_gpu();
}

TEST(CublasLtRoute, ComputesEveryKindOfBlock) {
  for (int variant = 0; variant < 64; ++variant) {
    SCOPED_TRACE(variant);
    const auto has = [variant](int bit) { return (variant >> bit & 1) != 0; };
    BlockSpec spec{.dtype = variant % 5 == 0 ? DType::kFloat16 : DType::kBFloat16,
                   .shape = mlp_shape(1 + variant % 7, has(0) ? 43 : 40, has(0) ? 77 : 72,
                                      static_cast<Activation>(variant / 3 % 6), has(1)),
                   .biased = has(2),
                   .residual = has(3),
                   .merged_gate = has(4)};
    spec.shape.layer_storage[0].transposed = spec.shape.layer_storage[1].transposed = has(5);
    RandomBlock block(Device::cpu(), spec);
    block.poison_output();
    launches_of(block.chain(0, spec.shape.tokens));
  }
}

TEST(CublasLtRoute, NeighbouringGateAndUpAreOneProductInEitherOrder) {
  for (const bool transposed : {false, true}) {
    BlockSpec spec{.shape = mlp_shape(5, 40, 72, Activation::kSilu, true)};
    spec.shape.layer_storage[0].transposed = transposed;
    const RandomBlock merged(Device::cpu(), spec);
    Chain chain = merged.chain(0, 5);
    EXPECT_EQ(launches_of(chain, {1, 2}).products, (Ranks{1, 2}));
    std::swap(*chain.layers()[0].gate, chain.layers()[0].weight);
    EXPECT_EQ(launches_of(chain, {1, 2}).products, (Ranks{1, 2}));

    spec.merged_gate = false;
    const HostGpu apart = launches_of(RandomBlock(Device::cpu(), spec).chain(0, 5), {1, 2});
    EXPECT_EQ(apart.products, (Ranks{1, 1, 2}));
    EXPECT_EQ(apart.pointwise_passes, 1);
  }
}

TEST(CublasLtRoute, TakesAnExtraPassOnlyForWhatTheEpilogueCannotDo) {
  const auto block_of = [](std::int64_t tokens, Activation activation) {
    return RandomBlock(Device::cpu(),
                       {.shape = mlp_shape(tokens, 48, 64, activation, false), .biased = true});
  };
  EXPECT_EQ(launches_of(block_of(5, Activation::kIdentity).chain(0, 5)).pointwise_passes, 0);
  EXPECT_EQ(launches_of(block_of(5, Activation::kGelu).chain(0, 5)).pointwise_passes, 1);

  const RandomBlock block = block_of(6, Activation::kGeluTanh);
  EXPECT_EQ(launches_of(block.chain(0, 6), {}, /*epilogues=*/false).pointwise_passes, 2);
  Chain chain = block.chain(0, 5);
  EXPECT_EQ(launches_of(chain).pointwise_passes, 0);
  chain.layers()[0].bias->stride = 0;
  chain.layers()[1].bias->data = static_cast<const std::uint16_t*>(chain.x.data) + 1;
  EXPECT_EQ(launches_of(chain).pointwise_passes, 2);
}

TEST(CublasLtRoute, ARankThatTheHeuristicLacksRunsItsFirst) {
  const RandomBlock block(Device::cpu(), {.shape = mlp_shape(5, 40, 72, Activation::kRelu, false)});
  EXPECT_EQ(launches_of(block.chain(0, 5), {7, 2}).products, (Ranks{0, 2}));
}

TEST(CublasLtRoute, ALimitOnSmsShrinksTheClustersOfKernelsThatAllowIt) {
  const RandomBlock block(Device::cpu(), {.shape = mlp_shape(5, 40, 72, Activation::kRelu, false)});
  EXPECT_EQ(launches_of(block.chain(0, 5), {0, 1}, true, {.max_sms = 66}).products,
            (Ranks{gpu::kInPairs, 1}));
}

TEST(CublasLtRoute, TheLastLayerMayHaveAGateOrAnActivation) {
  for (int variant = 0; variant < 12; ++variant) {
    SCOPED_TRACE(variant);
    ChainShape shape = mlp_shape(5, 40, 77, static_cast<Activation>(variant / 2), variant % 2 == 1);
    shape.layer_count = 1;
    RandomBlock block(Device::cpu(), {.shape = shape, .biased = true});
    block.poison_output();
    launches_of(block.chain(0, 5));
  }
}

TEST(CublasLtRoute, RowsPast32BitsRunInBatchesAlsoInPlace) {
  constexpr std::int64_t kTokens = 5;
  constexpr std::int64_t kStride = 1'000'000'000;
  constexpr std::size_t kBytes = kTokens * kStride * kElementBytes;
  void* sparse = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (sparse == MAP_FAILED) GTEST_SKIP() << "cannot reserve 10 GB of addresses";
  const RandomBlock block(Device::cpu(),
                          {.shape = mlp_shape(kTokens, 40, 72, Activation::kSilu, true)});
  Chain chain = block.chain(0, kTokens);
  for (std::int64_t row = 0; row < kTokens; ++row) {
    std::memcpy(static_cast<std::uint16_t*>(sparse) + row * kStride,
                static_cast<const std::uint16_t*>(chain.x.data) + row * 40, 40 * kElementBytes);
  }
  chain.out = {sparse, kTokens, 40, kStride};
  chain.residual = chain.x = chain.out;
  EXPECT_EQ(launches_of(chain).products.size(), 3 * 2);
  munmap(sparse, kBytes);
}

TEST(CublasLtRoute, TheWorkspaceGrowsWithTokensUpToOneBatch) {
  Chain chain{.operation = "test",
              .layer_storage = {Layer{.weight = {nullptr, 16384, 128}},
                                Layer{.weight = {nullptr, 128, 16384}}},
              .layer_count = 2};
  std::size_t previous = 0;
  for (chain.x.rows = 1; chain.x.rows < 1'000'000; chain.x.rows += 1 + chain.x.rows / 100) {
    ASSERT_LE(previous, cublaslt_workspace_size(chain));
    previous = cublaslt_workspace_size(chain);
  }
  EXPECT_LT(previous, std::size_t{4200} << 20);
}

}  // namespace
}  // namespace tilepipe::gpu
