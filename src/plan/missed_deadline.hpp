// How a wait that timed out tells the host.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "plan/decode_schedule.hpp"
#include "tilepipe/device/signal.hpp"

namespace tilepipe {

/// Lies in host memory that the device can write.
struct MissedDeadline {
  enum class Awaited : std::int32_t { kTile, kNorm, kLink, kRank, kTokenCount, kSameCall };

  /// Shared by many records, so that the host need read only one word before each call.
  std::uint32_t* alarm;
  /// No host code runs in a graph's replay, so only a failed kernel makes the miss known.
  bool traps;

  std::uint32_t raised;
  Awaited awaited;
  std::int32_t device;  ///< Among those of a parallel block.
  std::int32_t awaited_rank;
  std::int32_t layer;
  std::int32_t row_tile;
  std::int32_t column_tile;
  std::int32_t awaited_layer;
  std::int32_t awaited_column_tile;
  std::int32_t awaited_split;  ///< -1 for a finished tile.
  std::uint32_t expected;
  std::uint32_t seen;
};

TILEPIPE_HOST_DEVICE void raise_miss(MissedDeadline& record) {
  publish<Scope::kSystem>(record.raised, 1);
  publish<Scope::kSystem>(*record.alarm, 1);
#ifdef __CUDA_ARCH__
  if (!record.traps) return;
  fence_before_marks<Scope::kSystem>();
  // A fault ends the launch as a trap would. A trap is control flow, past which ptxas takes the
  // warp for diverged and forgets each role's count of registers, so the Hopper kernels would
  // spill.
  asm volatile("st.global.u32 [%0], 0;" ::"l"(std::uint64_t{0}) : "memory");
#endif
}

/// Describes the wait of `work` for `flag`, unless an earlier miss has yet to be reported. Only
/// one thread of a launch may call it.
TILEPIPE_HOST_DEVICE void record_miss(MissedDeadline& record, const Schedule& schedule,
                                      const Task& work, int flag, std::uint32_t expected,
                                      std::uint32_t seen) {
  if (observe<Scope::kSystem>(record.raised) != 0) return;
  const int split = flag - partial_flag(schedule.stages[work.stage], work, 0);
  const bool is_addend = split >= 0;  // The flags of earlier stages come first.
  record.awaited =
      flag < schedule.flag_count ? MissedDeadline::Awaited::kTile : MissedDeadline::Awaited::kNorm;
  record.layer = schedule.first_layer + work.stage;
  record.row_tile = work.row_tile;
  record.column_tile = work.column_tile;
  record.awaited_layer = schedule.first_layer + work.stage - (is_addend ? 0 : 1);
  record.awaited_column_tile =
      is_addend ? work.column_tile
                : flag - tile_flag(schedule.stages[work.stage - 1], work.row_tile, 0);
  record.awaited_split = is_addend ? split : -1;
  record.expected = expected;
  record.seen = seen;
  raise_miss(record);
}

/// The same in the decode kernel.
TILEPIPE_HOST_DEVICE void record_miss(MissedDeadline& record, const DecodeSchedule& schedule,
                                      const Task& work, int flag, std::uint32_t expected,
                                      std::uint32_t seen) {
  if (observe<Scope::kSystem>(record.raised) != 0) return;
  const DecodeStageSchedule& stage = schedule.stages[work.stage];
  int number = 0;
  while (flag >= schedule.stages[number].end_flag()) ++number;
  const DecodeStageSchedule& source = schedule.stages[number];
  record.awaited = source.kind == StageKind::kGemm ? MissedDeadline::Awaited::kTile
                                                   : MissedDeadline::Awaited::kNorm;
  record.layer = stage.layer;
  record.row_tile = 0;
  record.column_tile = work.column_tile;
  record.awaited_layer = source.layer;
  record.awaited_column_tile = (flag - source.first_flag) / source.flags_per_tile;
  record.awaited_split = -1;
  record.expected = expected;
  record.seen = seen;
  raise_miss(record);
}

/// The same for a wait on another device's tile, under the link flag of `column_block`.
TILEPIPE_HOST_DEVICE void record_link_miss(MissedDeadline& record, int device, const Task& work,
                                           int column_block, std::uint32_t expected,
                                           std::uint32_t seen) {
  if (observe<Scope::kSystem>(record.raised) != 0) return;
  record.awaited = MissedDeadline::Awaited::kLink;
  record.device = device;
  record.layer = work.stage;
  record.row_tile = work.row_tile;
  record.column_tile = work.column_tile;
  record.awaited_column_tile = column_block;
  record.expected = expected;
  record.seen = seen;
  raise_miss(record);
}

/// The same for a rank that did not come, or came with another call. -1 stands for any.
TILEPIPE_HOST_DEVICE void record_absence(MissedDeadline& record, MissedDeadline::Awaited what,
                                         int rank, int awaited_rank) {
  if (observe<Scope::kSystem>(record.raised) != 0) return;
  record.awaited = what;
  record.device = rank;
  record.awaited_rank = awaited_rank;
  raise_miss(record);
}

/// The record in words, if it was raised. It is cleared for the next miss.
std::optional<std::string> take_report(MissedDeadline& record);

/// Saturates, so that any finite timeout is valid.
std::uint64_t timeout_ns(double timeout_s);
/// That of one launch's waits.
std::uint64_t timeout_ns(const Execution& execution);

}  // namespace tilepipe
