#include "parallel/capabilities.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/gpu.hpp"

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

Verdict decide(const DeviceFacts& facts, Strategy asked, Kernel kernel) {
  const std::string no_kernel = why_no_chain_kernel(facts, kernel);
  const std::string no_signals = why_reach_is_under(facts, gpu::Reach::kFull);
  // Within a process, events order whole steps. Ranks need signals even for that.
  const std::string no_links =
      facts.is_group ? no_signals : why_reach_is_under(facts, gpu::Reach::kNoAtomics);
  if (!no_links.empty() && !facts.nccl_failure.empty()) {
    const DeviceFacts first{.compute_capability = facts.compute_capability};
    const std::string& no_own_kernel =
        facts.is_group ? no_kernel : why_no_chain_kernel(first, kernel);
    return {.strategies = {no_own_kernel.empty() ? Strategy::kPipeline : Strategy::kTensor},
            .fallback_reason =
                fmt::format("{}, and {}, so {} works alone", no_links, facts.nccl_failure,
                            facts.is_group ? "each rank" : "the first device")};
  }

  Verdict verdict{.topology = {facts.count, facts.is_group, facts.shares_memory},
                  .has_links = no_links.empty(),
                  .strategies = strategies_for(asked, facts.count)};
  const std::string& no_fusion = !no_links.empty()    ? no_links
                                 : !no_kernel.empty() ? no_kernel
                                                      : no_signals;
  const auto dropped = std::erase_if(verdict.strategies, [&](Strategy strategy) {
    return strategy != Strategy::kTensor && !(is_fused(strategy) ? no_fusion : no_links).empty();
  });
  if (verdict.strategies.empty()) verdict.strategies = {Strategy::kTensor};
  const bool was_wanted = asked == Strategy::kAuto && kernel == Kernel::kCublasLt;
  if (dropped > 0 && !(was_wanted && verdict.has_links)) {
    verdict.fallback_reason =
        fmt::format("{}, so {}", no_fusion,
                    !verdict.has_links         ? "'tensor' runs over NCCL"
                    : asked == Strategy::kAuto ? "only the strategies on cuBLASLt run"
                                               : "'tensor' runs");
  }
  verdict.topology.has_nccl =
      facts.nccl_failure.empty() && std::ranges::count(verdict.strategies, Strategy::kTensor) > 0;
  return verdict;
}

}  // namespace tilepipe
