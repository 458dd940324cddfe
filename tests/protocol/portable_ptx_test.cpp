// The order of the portable kernel's waits, on every path through its PTX for Blackwell. That has
// Cluster Launch Control, which no other GPU can run.
#include <gtest/gtest.h>

#include <array>

#include "ptx_kernel.hpp"

namespace tilepipe::protocol {
namespace {

constexpr std::string_view kBlockBarrier = "bar.sync 0";
constexpr std::string_view kCopy = "cp.async.cg";
constexpr std::string_view kCopiesLanded = "cp.async.wait_group";
constexpr std::string_view kStoreResult = "st.global.cg";
constexpr std::string_view kRequest = "clusterlaunchcontrol.try_cancel";
constexpr std::string_view kReadReply = "clusterlaunchcontrol.query_cancel.is_canceled";
constexpr std::string_view kProxyFence = "fence.proxy.async.shared::cta";
constexpr std::string_view kSetUp = "mbarrier.init";

constexpr auto kOrders = std::to_array<Rule>({
    {"all results are stored before the release", kStoreResult, kBlockBarrier, "st.release.gpu"},
    {"a barrier parts an acquire from its copies", "ld.acquire.gpu", kBlockBarrier, kCopy},
    {"copies land before they are read", "cp.async.commit_group", kCopiesLanded, "ldmatrix"},
    {"the other threads' copies too", kCopiesLanded, kBlockBarrier, "ldmatrix"},
    {"earlier kernels end before a copy", kSetUp, "griddepcontrol.wait", kCopy},
    {"and before a store", kSetUp, "griddepcontrol.wait", kStoreResult},
    {"the barrier is set up before a request", kSetUp, kProxyFence, kRequest},
    {"each request arms the barrier", kRequest, "mbarrier.arrive.expect_tx", kRequest},
    {"a reply is awaited before it is read", kRequest, "mbarrier.try_wait", "ld.shared.b128"},
    {"each reply is read before the next request", kRequest, kReadReply, kRequest},
    {"a fence parts a reply from the next", kReadReply, kProxyFence, kRequest},
});

const PtxKernel& portable_kernel() {
  static const PtxKernel kernel(read_ptx(PORTABLE_PTX_FILE), "portable_chain_kernel");
  return kernel;
}

TEST(PortablePtx, KeepsEveryOrder) {
  for (const Rule& rule : kOrders) EXPECT_TRUE(portable_kernel().keeps(rule)) << rule.name;
}

TEST(PortablePtx, ReadsNeitherStaleDataNorTheNumberOfACancelledBlock) {
  for (const std::string_view instruction :
       {"ld.global.nc", "cp.async.ca", "clusterlaunchcontrol.query_cancel.get_first_ctaid"}) {
    EXPECT_FALSE(portable_kernel().has(instruction)) << instruction;
  }
}

}  // namespace
}  // namespace tilepipe::protocol
