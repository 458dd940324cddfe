// Checks the fences and waits around a tile's flag on every path through the compiled kernel. The
// hardware forgives most such mistakes most of the time, so a stress test alone would miss them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "ptx_kernel.hpp"

namespace tilepipe::protocol {
namespace {

constexpr std::string_view kWriteShared = "stmatrix";
constexpr std::string_view kSharedFence = "fence.proxy.async.shared::cta";
constexpr std::string_view kArrive = "mbarrier.arrive";
constexpr std::string_view kStore = "cp.async.bulk.tensor.2d.global.shared::cta";
constexpr std::string_view kCommit = "cp.async.bulk.commit_group";
constexpr std::string_view kAnyWait = "cp.async.bulk.wait_group";
constexpr std::string_view kFullWait = "cp.async.bulk.wait_group 0";
constexpr std::string_view kGlobalFence = "fence.proxy.async.global";
constexpr std::string_view kPublish = "st.release.gpu";
constexpr std::string_view kAcquire = "ld.acquire.gpu";
constexpr std::string_view kLoadTile = "cp.async.bulk.tensor.2d.shared::cluster.global";
constexpr std::string_view kLoadPartials = "cp.async.bulk.shared::cluster.global";

constexpr std::array kRules{
    Rule{"writers fence before the barrier", kWriteShared, kSharedFence, kArrive},
    Rule{"stores are committed before the wait", kStore, kCommit, kAnyWait},
    Rule{"stores are complete before the release", kStore, kFullWait, kPublish},
    Rule{"a fence precedes the release", kFullWait, kGlobalFence, kPublish},
    Rule{"a fence parts the acquire from tile loads", kAcquire, kGlobalFence, kLoadTile},
    Rule{"a fence parts the acquire from loads of partials", kAcquire, kGlobalFence, kLoadPartials},
};

/// Accesses too weak for a flag, or that may return data from before the kernel started. An acquire
/// at the block's scope is right for shared memory, so only its generic and global forms are here.
constexpr auto kForbidden = std::to_array<std::string_view>(
    {"ld.relaxed.gpu", "st.relaxed.gpu", "ld.volatile.global", "st.volatile.global",
     "ld.acquire.cta.u32", "ld.acquire.cta.global", "ld.acquire.cluster", "st.release.c",
     "ld.global.nc"});

std::string compiled_ptx() {
  return read_ptx(PTX_FILE);
}

std::vector<std::string_view> broken_rules(const std::string& ptx) {
  const PtxKernel kernel(ptx, "chain_kernel");
  std::vector<std::string_view> broken;
  for (const Rule& rule : kRules) {
    if (!kernel.keeps(rule)) broken.push_back(rule.name);
  }
  for (const std::string_view instruction : kForbidden) {
    if (kernel.has(instruction)) broken.push_back(instruction);
  }
  return broken;
}

/// One copy of the PTX for each occurrence of `from`, with only that one replaced.
std::vector<std::string> mutants(std::string_view from, const std::string& to) {
  const std::string ptx = compiled_ptx();
  const std::size_t start = ptx.find("chain_kernel", ptx.find(".entry"));
  std::vector<std::string> result;
  for (std::size_t at = ptx.find(from, start); at != std::string::npos;
       at = ptx.find(from, at + 1)) {
    result.push_back(std::string(ptx).replace(at, from.size(), to));
  }
  return result;
}

TEST(PtxOrder, TheChainKernelKeepsEveryRule) {
  EXPECT_THAT(broken_rules(compiled_ptx()), testing::IsEmpty());
}

TEST(PtxOrder, ALinkIsMarkedOnlyAfterItsStoresAndOneSystemFence) {
  constexpr std::string_view kSystemFence = "fence.acq_rel.sys";
  constexpr std::string_view kMark = "st.relaxed.sys";
  const PtxKernel kernel(compiled_ptx(), "linked_store_kernel");
  ASSERT_TRUE(kernel.has_path(kStore, kMark));
  EXPECT_FALSE(kernel.has_path(kStore, kSystemFence, kFullWait));
  EXPECT_FALSE(kernel.has_path(kFullWait, kSystemFence, kGlobalFence));
  EXPECT_FALSE(kernel.has_path(kStore, kMark, kSystemFence));
}

TEST(PtxOrder, SystemScopeReachesTheInstructions) {
  const PtxKernel kernel(compiled_ptx(), "system_scope_kernel");
  EXPECT_TRUE(kernel.has_path("ld.acquire.sys", "st.release.sys"));
}

TEST(PtxOrder, APipelineStagePushesBehindOneSystemFence) {
  const PtxKernel kernel(compiled_ptx(), "pipeline_stage_kernel");
  constexpr std::string_view kWork = "sin.approx";
  constexpr std::string_view kPush = "st.relaxed.sys";
  for (const Rule& rule :
       {Rule{"the block waits for its tile", "ld.acquire.sys", "bar.sync", kWork},
        Rule{"the block is done before the fence", kWork, "bar.sync", "fence"},
        Rule{"a system fence precedes a push", kWork, "fence.acq_rel.sys", kPush}}) {
    EXPECT_TRUE(kernel.keeps(rule)) << rule.name;
  }
  EXPECT_FALSE(kernel.has_path(kPush, "fence")) << "all pushes share the fence";
}

TEST(PtxOrder, EveryRuleIsBrokenByRemovingOrPredicatingOneInstruction) {
  for (const Rule& rule : kRules) {
    for (const std::string& replacement : {std::string("nop"), "@%p1 " + std::string(rule.via)}) {
      const auto breaks_rule = [&](const std::string& mutant) {
        return std::ranges::count(broken_rules(mutant), rule.name) == 1;
      };
      EXPECT_TRUE(std::ranges::any_of(mutants(rule.via, replacement), breaks_rule))
          << rule.name << ", with " << replacement;
    }
  }
}

TEST(PtxOrder, WeakerInstructionsAreCaught) {
  const std::vector<std::pair<std::string_view, std::string>> weakenings{
      {kFullWait, "cp.async.bulk.wait_group.read 0"},
      {kFullWait, "cp.async.bulk.wait_group 1"},
      {kStore, "st.release.gpu.u32 [%rd1], %r1; " + std::string(kStore)},
      {kPublish, "st.relaxed.gpu"},
      {kPublish, "st.release.cta"},
      {kAcquire, "ld.relaxed.gpu"},
      {kAcquire, "ld.acquire.cluster"},
      {kAcquire, "ld.acquire.cta"},
  };
  for (const auto& [from, to] : weakenings) {
    const std::vector<std::string> weakened = mutants(from, to);
    ASSERT_FALSE(weakened.empty()) << from;
    EXPECT_THAT(broken_rules(weakened.front()), testing::Not(testing::IsEmpty())) << to;
  }
}

}  // namespace
}  // namespace tilepipe::protocol
