#include "parallel/capabilities.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/gpus.hpp"

namespace tilepipe {
namespace {

std::string why_reach_is_under(const DeviceFacts& facts, gpu::Reach needed) {
  if (!facts.is_one_host) return "the ranks are on different hosts";
  for (int from = 0; from < facts.count; ++from) {
    for (int to = 0; to < facts.count; ++to) {
      const gpu::Reach reach = facts.reach[from][to];
      if (from == to || reach >= needed) continue;
      const std::string_view lack = reach == gpu::Reach::kNone        ? "no peer access to"
                                    : reach == gpu::Reach::kNoAtomics ? "no native atomics on"
                                                                      : "only some atomics on";
      return fmt::format("device {} has {} the memory of device {}", from, lack, to);
    }
  }
  return facts.transfer_failure;
}

std::string why_no_chain_kernel(const DeviceFacts& facts, Kernel kernel) {
  for (int device = 0; device < facts.count; ++device) {
    const int capability = facts.compute_capability[device];
    if (capability == 0) continue;
    if (kernel == Kernel::kCublasLt) return "kernel is 'cublaslt'";
    if (kernel == Kernel::kPortable) return "kernel is 'portable', which cannot link devices";
    if (capability != gpu::kHopperCapability) {
      return fmt::format("device {} has compute capability {}.{}, and the fused kernel needs 9.0",
                         device, capability / 10, capability % 10);
    }
  }
  return {};
}

std::vector<Strategy> strategies_for(Strategy asked, int devices) {
  if (asked != Strategy::kAuto) return {asked};
  std::vector strategies{Strategy::kTensor, Strategy::kPipeline};
  if (devices == 1) return strategies;
  strategies.insert(strategies.end(), {Strategy::kTensorPipelined, Strategy::kMicroBatch});
  if (devices >= 4 && devices % 2 == 0) strategies.push_back(Strategy::kHybrid);
  return strategies;
}

}  // namespace

bool is_fused(Strategy strategy) {
  return strategy != Strategy::kTensor && strategy != Strategy::kMicroBatch;
}

Capabilities decide(const DeviceFacts& facts, Strategy asked, Kernel kernel) {
  const std::string no_kernel = why_no_chain_kernel(facts, kernel);
  const std::string no_signals = why_reach_is_under(facts, gpu::Reach::kFull);
  // Within a process, events order whole steps. Ranks need signals even for that.
  const std::string no_links =
      facts.is_group ? no_signals : why_reach_is_under(facts, gpu::Reach::kNoAtomics);
  if (!no_links.empty() && !facts.fallback_failure.empty()) {
    const DeviceFacts first{.compute_capability = facts.compute_capability};
    const std::string& no_own_kernel =
        facts.is_group ? no_kernel : why_no_chain_kernel(first, kernel);
    return {.strategies = {no_own_kernel.empty() ? Strategy::kPipeline : Strategy::kTensor},
            .fallback_reason =
                fmt::format("{}, and {}, so {} works alone", no_links, facts.fallback_failure,
                            facts.is_group ? "each rank" : "the first device"),
            .has_corrupt_link = facts.has_corrupt_link};
  }

  Capabilities capabilities{.topology = {facts.count, facts.is_group, facts.shares_memory},
                            .has_links = no_links.empty(),
                            .strategies = strategies_for(asked, facts.count),
                            .has_corrupt_link = facts.has_corrupt_link};
  const std::string& no_fusion = !no_links.empty()    ? no_links
                                 : !no_kernel.empty() ? no_kernel
                                                      : no_signals;
  const auto dropped = std::erase_if(capabilities.strategies, [&](Strategy strategy) {
    return strategy != Strategy::kTensor && !(is_fused(strategy) ? no_fusion : no_links).empty();
  });
  if (capabilities.strategies.empty()) capabilities.strategies = {Strategy::kTensor};
  const bool was_wanted = asked == Strategy::kAuto && kernel == Kernel::kCublasLt;
  if (dropped > 0 && !(was_wanted && capabilities.has_links)) {
    capabilities.fallback_reason = fmt::format(
        "{}, so {}", no_fusion,
        !capabilities.has_links    ? (facts.is_group ? "'tensor' runs over NCCL"
                                                     : "'tensor' runs over the driver's copies")
        : asked == Strategy::kAuto ? "only the strategies on cuBLASLt run"
                                   : "'tensor' runs");
  }
  capabilities.topology.copies_by_driver = !facts.is_group && !capabilities.has_links;
  capabilities.topology.has_nccl =
      facts.is_group && facts.fallback_failure.empty() &&
      std::ranges::count(capabilities.strategies, Strategy::kTensor) > 0;
  return capabilities;
}

}  // namespace tilepipe
