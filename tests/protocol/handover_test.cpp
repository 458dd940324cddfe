#include "handover.hpp"

#include <gtest/gtest.h>

#include <iostream>
#include <string>
#include <utility>

namespace tilepipe::protocol {
namespace {

class GpuHandover : public testing::TestWithParam<Scope> {
 protected:
  void SetUp() override {
    if (!has_hopper()) GTEST_SKIP() << "there is no Hopper GPU";
  }

  static std::uint32_t count_wrong_tiles(Handover handover) {
    handover.scope = GetParam();
    const HandoverResult result = run_handover(handover);
    EXPECT_EQ(result.missed_deadlines, 0);
    EXPECT_EQ(result.checked_tiles, result.pairs * handover.rounds_per_pair);
    return result.wrong_tiles;
  }

  /// The hardware forgives some mutants, so only the PTX check guards against those.
  static void record_mutants(Handover handover) {
    for (const auto& [mutant, name] : {std::pair(Mutant::kEarlySignal, "early_signal"),
                                       std::pair(Mutant::kReadWait, "read_wait"),
                                       std::pair(Mutant::kNoSharedFence, "no_shared_fence"),
                                       std::pair(Mutant::kNoLoadFence, "no_load_fence"),
                                       std::pair(Mutant::kRelaxedFlag, "relaxed_flag")}) {
      handover.mutant = mutant;
      const std::uint32_t wrong = count_wrong_tiles(handover);
      RecordProperty(name, std::to_string(wrong));
      std::cout << name << (wrong > 0 ? " was caught: " : " survived: ") << wrong
                << " wrong tiles\n";
      EXPECT_TRUE(wrong > 0 || mutant != Mutant::kEarlySignal);
    }
  }
};

/// A suite of its own, since no specification promises that bulk copies reach host memory.
using HostMemoryHandover = GpuHandover;

TEST_P(GpuHandover, BulkStoresArriveWhole) {
  EXPECT_EQ(count_wrong_tiles({.rounds_per_pair = 50'000}), 0);
}

TEST_P(GpuHandover, PlainStoresArriveWhole) {
  EXPECT_EQ(count_wrong_tiles({.plain_stores = true, .rounds_per_pair = 25'000}), 0);
}

TEST_P(GpuHandover, AnEarlySignalIsCaught) {
  record_mutants({.rounds_per_pair = 10'000});
}

TEST_P(HostMemoryHandover, StoresArriveWholeAndAnEarlySignalIsCaught) {
  EXPECT_EQ(count_wrong_tiles({.host_memory = true, .rounds_per_pair = 4000}), 0);
  record_mutants({.host_memory = true, .rounds_per_pair = 1000});
}

std::string scope_name(const testing::TestParamInfo<Scope>& test) {
  return test.param == Scope::kGpu ? "gpu_scope" : "system_scope";
}

INSTANTIATE_TEST_SUITE_P(, GpuHandover, testing::Values(Scope::kGpu, Scope::kSystem), scope_name);
INSTANTIATE_TEST_SUITE_P(, HostMemoryHandover, testing::Values(Scope::kSystem), scope_name);

}  // namespace
}  // namespace tilepipe::protocol
