// Experts that lie on several devices. Each device runs its own on all tokens, and skips the
// choices that its map leaves out.
#pragma once

#include <span>

#include "core/experts.hpp"
#include "parallel/peer_group.hpp"

namespace tilepipe {

/// What a PeerGroup must have. It holds the rows of 4096 tokens of DeepSeek-V3, there and back.
inline constexpr std::size_t kExpertRowBytes = std::size_t{120} << 20;

/// Whether that is enough for so many tokens of all ranks together.
bool fits_expert_rows(const Experts& experts, std::int64_t tokens);

/// `own` has this rank's tokens and experts, and `owners` is as in SharedChoices. A row travels
/// only to the ranks that need it, and the host never learns which. `number` is as for a summed
/// layer.
void run_spread_experts(const PeerGroup& group, const Experts& own, const Execution& execution,
                        const ConstVector& owners, std::span<const std::int64_t> tokens_by_rank,
                        std::uint32_t number, const WorkspaceSource& allocate);

/// Partitions of one GPU, or CPU threads, which all read the caller's tensors.
class ExpertDevices : public std::enable_shared_from_this<ExpertDevices> {
 public:
  /// Up to kMaxDevices.
  explicit ExpertDevices(std::vector<Processor> devices);

  /// Each device's experts have the same tokens and the same `out`.
  void run(std::span<const Experts> shares, const Execution& execution,
           const WorkspaceSource& allocate) const;

 private:
  std::vector<Processor> devices_;
  std::unique_ptr<Queues> queues_;
};

}  // namespace tilepipe
