// A call is lowered once, and then runs with any workspace.
#include "program/prepared_call.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "measure/random_block.hpp"
#include "measure/reference.hpp"
#include "program/recent_call.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

TEST(PreparedCall, RunsAgainInAnotherWorkspace) {
  const BlockSpec wide{.shape = mlp_shape(9, 136, 264, Activation::kSilu, true), .residual = true};
  for (const BlockSpec& spec : {wide, quantized(wide, Quantization{Recipe::kFp8Block})}) {
    const RandomBlock block(Device::cpu(), spec);
    Chain chain = block.chain(0, 9);
    chain.x.row_stride = 1;  // So it is copied into the workspace.
    const SpotCheck reference(Device::cpu(), chain);
    PreparedCall call(chain, {});
    Buffer memory(Device::cpu(), 2 * call.workspace_bytes() + 6);
    auto* const first = static_cast<std::byte*>(memory.data());
    for (std::byte* workspace : {first + call.workspace_bytes() + 6, first, first + 2}) {
      memory.fill(0xFF);
      std::memset(chain.out.data, 0xFF, 9 * chain.out.row_stride * kElementBytes);
      call.run({workspace, call.workspace_bytes()}, nullptr);
      EXPECT_LT(reference.error(), reference.limit());
      const std::span all(first, memory.bytes());
      EXPECT_TRUE(std::ranges::all_of(all, [&](const std::byte& byte) {
        return byte == std::byte{0xFF} ||
               (&byte >= workspace && &byte < workspace + call.workspace_bytes());
      }));
    }
    EXPECT_THROW(call.run({first, call.workspace_bytes() - 1}, nullptr), InvalidArgument);
  }
}

TEST(RecentCall, IsLoweredAgainIfAnythingDiffers) {
  const RandomBlock block(Device::cpu(),
                          {.shape = mlp_shape(9, 136, 264, Activation::kSilu, true)});
  const Chain chain = block.chain(0, 9);
  // The new one is made before the old one is freed, so their addresses differ.
  const auto address_of = [](const Chain& given, const Options& options = {}) {
    return &RecentCall(given, {.options = options}).prepared();
  };
  const PreparedCall* first = address_of(chain);
  EXPECT_EQ(address_of(Chain(chain)), first);
  EXPECT_NE(address_of(chain, {.max_sms = 1}), first);

  const std::vector<void (*)(Chain&)> changes{
      [](Chain& each) { each.dtype = DType::kFloat16; },
      [](Chain& each) { each.x.rows = each.out.rows = 8; },
      [](Chain& each) { each.residual = each.x; },
      [](Chain& each) {
        each.norm = Norm{{each.x.data, each.x.columns}};
      },
      [](Chain& each) { each.layers()[0].activation = Activation::kRelu; },
      [](Chain& each) { each.layers()[0].clamp.limit = 7; },
      [](Chain& each) {
        each.layers()[1].bias = {each.x.data, each.x.columns};
      }};
  for (const auto change : changes) {
    first = address_of(chain);
    Chain other = chain;
    change(other);
    EXPECT_NE(address_of(other), first);
  }
}

TEST(RecentCall, IsNotLentTwiceAtOnce) {
  const RandomBlock block(Device::cpu(),
                          {.shape = mlp_shape(9, 136, 264, Activation::kSilu, true)});
  const RecentCall outer(block.chain(0, 9), {});
  EXPECT_NE(&RecentCall(block.chain(0, 9), {}).prepared(), &outer.prepared());
}

}  // namespace
}  // namespace tilepipe
