// What follows each run of a pipeline, once all its kernels have ended: notice whether it went
// wrong, and move on to the next epoch. Only a run that went wrong has its counters rewritten.
#pragma once

#include <cstdint>

#include "tilepipe/device/protocol.hpp"

namespace tilepipe::protocol {

constexpr int kMostStages = 64;

/// A stage's handle, and the scoreboard that feeds its queue.
struct PlacedStage {
  StageHandle handle = {};
  ScoreboardEntry* scoreboard = nullptr;
  std::uint32_t entry_count = 0;
};

/// How one stage ended in a bad run.
struct StageFault {
  std::uint32_t finished = 0;
  std::uint32_t strays = 0;
  std::uint32_t timed_out = 0;
  std::int32_t unready_tile = kNoTile;
  std::uint32_t arrived = 0;  ///< Of the tiles that `unready_tile` needs.
  std::uint32_t needed = 0;
};

/// The first bad run that the program has yet to hear of. It lies in host memory.
struct RunFault {
  std::uint32_t is_raised = 0;
  StageFault stages[kMostStages];  // NOLINT(modernize-avoid-c-arrays): indexed in a kernel.
};

TILEPIPE_HOST_DEVICE bool went_wrong(const PlacedStage& stage) {
  const StageProgress& progress = *stage.handle.progress;
  return progress.finished != stage.handle.tile_count || progress.strays != 0;
}

TILEPIPE_HOST_DEVICE StageFault diagnose(const PlacedStage& stage) {
  const StageProgress& progress = *stage.handle.progress;
  StageFault fault{progress.finished, progress.strays, progress.abandoned == progress.epoch};
  for (std::uint32_t i = 0; i < stage.entry_count && fault.unready_tile == kNoTile; ++i) {
    const ScoreboardEntry& entry = stage.scoreboard[i];
    fault.arrived = entry.arrivals - progress.epoch * entry.needed;
    fault.needed = entry.needed;
    if (fault.arrived < fault.needed) fault.unready_tile = entry.tiles[0];
  }
  return fault;
}

/// Leaves the scoreboard and the queue as a good run would have.
TILEPIPE_HOST_DEVICE void repair(const PlacedStage& stage) {
  const StageHandle& handle = stage.handle;
  const std::uint32_t epoch = handle.progress->epoch;
  for (std::uint32_t i = 0; i < stage.entry_count; ++i) {
    stage.scoreboard[i].arrivals = (epoch + 1) * stage.scoreboard[i].needed;
  }
  *handle.queue.tail = (epoch + 1) * (handle.tile_count - handle.free_count);
  // Good runs rewrite every slot at least every second time, so no mark grows 2^32 epochs old.
  for (std::uint32_t i = 0; i <= handle.queue.slot_mask; ++i) {
    handle.queue.slots[i] = std::uint64_t{epoch} << 32;
  }
}

/// `is_bad_run` is whether any stage went wrong, since that spoils the counters of its consumers.
TILEPIPE_HOST_DEVICE void close_stage(const PlacedStage& stage, bool is_bad_run) {
  if (is_bad_run) repair(stage);
  StageProgress& progress = *stage.handle.progress;
  progress = {progress.epoch + 1, progress.epoch};
}

}  // namespace tilepipe::protocol
