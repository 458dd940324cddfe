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
    const Verdict verdict = decide(hoppers(count), Strategy::kAuto, Kernel::kAuto);
    EXPECT_EQ(verdict.strategies.size(), count >= 4 ? 5 : 4);
    EXPECT_TRUE(verdict.topology.has_nccl);
    EXPECT_EQ(verdict.fallback_reason, "");
  }
  EXPECT_FALSE(decide(hoppers(2), Strategy::kPipeline, Kernel::kAuto).topology.has_nccl);
}

TEST(Capabilities, OneMissingDirectionLeavesNcclOrOneDevice) {
  for (const auto& [from, to] : {std::pair(0, 3), {3, 0}}) {
    DeviceFacts facts = hoppers(4);
    facts.reach[from][to] = Reach::kNone;
    Verdict verdict = decide(facts, Strategy::kMicroBatch, Kernel::kAuto);
    EXPECT_THAT(verdict.strategies, ElementsAre(Strategy::kTensor));
    EXPECT_TRUE(verdict.topology.has_nccl && !verdict.has_links);
    EXPECT_THAT(verdict.fallback_reason,
                HasSubstr("device " + std::to_string(from) + " has no peer access"));

    facts.nccl_failure = "NCCL is missing";
    verdict = decide(facts, Strategy::kAuto, Kernel::kAuto);
    EXPECT_EQ(verdict.topology.devices, 1);
    EXPECT_THAT(verdict.fallback_reason, HasSubstr("NCCL is missing, so the first device works"));
  }
}

TEST(Capabilities, WithoutAllAtomicsNothingSignals) {
  for (const Reach reach : {Reach::kNoAtomics, Reach::kSomeAtomics}) {
    for (const bool is_group : {false, true}) {
      DeviceFacts facts = hoppers(2, is_group);
      facts.reach[1][0] = reach;
      const Verdict verdict = decide(facts, Strategy::kAuto, Kernel::kAuto);
      EXPECT_EQ(verdict.has_links, !is_group);
      EXPECT_EQ(verdict.strategies.size(), is_group ? 1 : 2);
      EXPECT_TRUE(std::ranges::none_of(verdict.strategies, is_fused));
      EXPECT_THAT(verdict.fallback_reason, HasSubstr("atomics"));
    }
  }
}

TEST(Capabilities, OnlyHopperRunsFusedStrategies) {
  DeviceFacts facts = hoppers(2);
  facts.compute_capability[1] = 100;
  const Verdict verdict = decide(facts, Strategy::kPipeline, Kernel::kAuto);
  EXPECT_THAT(verdict.strategies, ElementsAre(Strategy::kTensor));
  EXPECT_THAT(verdict.fallback_reason, HasSubstr("device 1 has compute capability 10.0"));
  EXPECT_EQ(decide(facts, Strategy::kMicroBatch, Kernel::kAuto).fallback_reason, "");

  const Verdict portable = decide(hoppers(2), Strategy::kPipeline, Kernel::kPortable);
  EXPECT_THAT(portable.strategies, ElementsAre(Strategy::kTensor));
  EXPECT_THAT(portable.fallback_reason, HasSubstr("kernel is 'portable'"));

  const Verdict asked = decide(hoppers(2), Strategy::kAuto, Kernel::kCublasLt);
  EXPECT_THAT(asked.strategies, ElementsAre(Strategy::kTensor, Strategy::kMicroBatch));
  EXPECT_EQ(asked.fallback_reason, "");
}

TEST(Capabilities, AFailedSelfTestOrASecondHostLeavesNccl) {
  DeviceFacts failed = hoppers(2);
  failed.transfer_failure = "it was corrupt";
  DeviceFacts apart = hoppers(2, /*is_group=*/true);
  apart.is_one_host = false;
  for (const DeviceFacts& facts : {failed, apart}) {
    const Verdict verdict = decide(facts, Strategy::kAuto, Kernel::kAuto);
    EXPECT_THAT(verdict.strategies, ElementsAre(Strategy::kTensor));
    EXPECT_FALSE(verdict.has_links);
    EXPECT_THAT(verdict.fallback_reason, HasSubstr(facts.is_group ? "hosts" : "corrupt"));
  }
}

}  // namespace
}  // namespace tilepipe
