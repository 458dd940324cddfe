// Brings each missed deadline to the thread, and the parallel block, that it hit.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "plan/missed_deadline.hpp"

namespace tilepipe {

/// The parallel block that a call belongs to, if any. Blocks that share a workspace count as one.
struct MissScope {
  std::uint64_t block = 0;
  /// After a miss the block fails for good, as one of a group does.
  bool is_lasting = false;
};

MissScope make_miss_scope(bool is_lasting);

/// Where this thread's call reports. Its GPU must be current. Records are never freed, so no graph
/// can outlive one.
MissedDeadline* miss_record(const Execution& execution, const MissScope& scope, bool is_captured);

/// Throws TimeoutError for a miss of this thread or block under OnTimeout::kError that it has yet
/// to hear of. It waits for nothing.
void throw_if_missed(const MissScope& scope = {});

/// Takes the block's miss, so that nobody else hears of it. Its calls must have ended.
std::optional<std::string> take_miss(const MissScope& scope);

}  // namespace tilepipe
