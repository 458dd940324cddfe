// What runs on machines that are described rather than present.
#include "parallel/capabilities.hpp"

#include <gmock/gmock.h>

namespace tilepipe {
namespace {

using gpu::Reach;
using testing::ElementsAre;
using testing::HasSubstr;

DeviceFacts hoppers(int count, bool is_group = false) {
  DeviceFacts facts{.count = count, .is_group = is_group};
  facts.compute_capability.fill(90);
  for (auto& row : facts.reach) row.fill(Reach::kFull);
  return facts;
}

TEST(Capabilities, AFullyLinkedNodeRunsEverything) {
  for (const int count : {2, 3, 4, 8}) {
    const Capabilities capabilities = decide(hoppers(count), Strategy::kAuto, Kernel::kAuto);
    EXPECT_EQ(capabilities.strategies.size(), count >= 4 ? 5 : 4);
    EXPECT_FALSE(capabilities.topology.keeps_steps_local());
    EXPECT_EQ(capabilities.fallback_reason, "");
  }
  EXPECT_TRUE(decide(hoppers(2, true), Strategy::kAuto, Kernel::kAuto).topology.has_nccl);
  EXPECT_FALSE(decide(hoppers(2, true), Strategy::kPipeline, Kernel::kAuto).topology.has_nccl);
}

TEST(Capabilities, OneMissingDirectionLeavesCopiesOrOneDevice) {
  for (const auto& [from, to] : {std::pair(0, 3), {3, 0}}) {
    DeviceFacts facts = hoppers(4);
    facts.reach[from][to] = Reach::kNone;
    Capabilities capabilities = decide(facts, Strategy::kMicroBatch, Kernel::kAuto);
    EXPECT_THAT(capabilities.strategies, ElementsAre(Strategy::kTensor));
    EXPECT_TRUE(capabilities.topology.copies_by_driver && !capabilities.has_links);
    EXPECT_THAT(capabilities.fallback_reason,
                HasSubstr("device " + std::to_string(from) + " has no peer access"));

    facts.fallback_failure = "copies fail";
    capabilities = decide(facts, Strategy::kAuto, Kernel::kAuto);
    EXPECT_EQ(capabilities.topology.devices, 1);
    EXPECT_THAT(capabilities.fallback_reason, HasSubstr("copies fail, so the first device works"));
  }
}

TEST(Capabilities, WithoutAllAtomicsNothingSignals) {
  for (const Reach reach : {Reach::kNoAtomics, Reach::kSomeAtomics}) {
    for (const bool is_group : {false, true}) {
      DeviceFacts facts = hoppers(2, is_group);
      facts.reach[1][0] = reach;
      const Capabilities capabilities = decide(facts, Strategy::kAuto, Kernel::kAuto);
      EXPECT_EQ(capabilities.has_links, !is_group);
      EXPECT_EQ(capabilities.strategies.size(), is_group ? 1 : 2);
      EXPECT_TRUE(std::ranges::none_of(capabilities.strategies, is_fused));
      EXPECT_THAT(capabilities.fallback_reason, HasSubstr("atomics"));
    }
  }
}

TEST(Capabilities, OnlyHopperRunsFusedStrategies) {
  DeviceFacts facts = hoppers(2);
  facts.compute_capability[1] = 100;
  const Capabilities capabilities = decide(facts, Strategy::kPipeline, Kernel::kAuto);
  EXPECT_THAT(capabilities.strategies, ElementsAre(Strategy::kTensor));
  EXPECT_THAT(capabilities.fallback_reason, HasSubstr("device 1 has compute capability 10.0"));
  EXPECT_EQ(decide(facts, Strategy::kMicroBatch, Kernel::kAuto).fallback_reason, "");

  const Capabilities portable = decide(hoppers(2), Strategy::kPipeline, Kernel::kPortable);
  EXPECT_THAT(portable.strategies, ElementsAre(Strategy::kTensor));
  EXPECT_THAT(portable.fallback_reason, HasSubstr("kernel is 'portable'"));

  const Capabilities asked = decide(hoppers(2), Strategy::kAuto, Kernel::kCublasLt);
  EXPECT_THAT(asked.strategies, ElementsAre(Strategy::kTensor, Strategy::kMicroBatch));
  EXPECT_EQ(asked.fallback_reason, "");
}

TEST(Capabilities, AFailedSelfTestOrASecondHostLeavesTheFallback) {
  DeviceFacts failed = hoppers(2);
  failed.transfer_failure = "it was corrupt";
  DeviceFacts apart = hoppers(2, /*is_group=*/true);
  apart.is_one_host = false;
  for (const DeviceFacts& facts : {failed, apart}) {
    const Capabilities capabilities = decide(facts, Strategy::kAuto, Kernel::kAuto);
    EXPECT_THAT(capabilities.strategies, ElementsAre(Strategy::kTensor));
    EXPECT_FALSE(capabilities.has_links);
    EXPECT_EQ(capabilities.topology.has_nccl, facts.is_group);
    EXPECT_THAT(capabilities.fallback_reason, HasSubstr(facts.is_group ? "hosts" : "corrupt"));
  }
}

}  // namespace
}  // namespace tilepipe
