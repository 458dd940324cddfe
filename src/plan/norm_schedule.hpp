// RMSNorm as a launch's first stage. Its tickets come before the Schedule's, and its flags after.
#pragma once

#include <algorithm>
#include <bit>

#include "core/passes.hpp"
#include "plan/schedule.hpp"

namespace tilepipe {

inline constexpr int kRowPassWarps = 8;

/// All zeros stands for no norm.
struct NormSchedule {
  RowNorm operands;
  int row_shift;  ///< A task has 1 << row_shift rows.
  int task_count;
  int ticket_count;
};

/// Few rows in a task spread few tokens over many SMs, but a tile should not await more flags than
/// one warp polls at once. Many tokens make one task for each SM or so, as each costs a signal.
inline NormSchedule make_norm_schedule(const RowNorm& operands, const Schedule& schedule,
                                       bool batch_invariant = false) {
  constexpr int kTasksWanted = 128;
  constexpr int kMostRows = 32;
  // With fewer rows several warps share each, which changes the order of its squares.
  const int fewest_rows = batch_invariant
                              ? kRowPassWarps
                              : ceil_div(smaller(schedule.tokens, schedule.tile_tokens), 32);
  const int even_rows = smaller(ceil_div(schedule.tokens, kTasksWanted), kMostRows);
  const auto rows = std::bit_ceil(static_cast<unsigned>(std::max(fewest_rows, even_rows)));
  const int tasks = ceil_div(schedule.tokens, static_cast<int>(rows));
  return {operands, std::countr_zero(rows), tasks, ceil_div(tasks, schedule.cluster_size)};
}

/// A task of the norm has its number as `row_tile`.
TILEPIPE_HOST_DEVICE Task task(const Schedule& schedule, const NormSchedule& norm, int ticket,
                               int rank) {
  if (ticket >= norm.ticket_count) return task(schedule, ticket - norm.ticket_count, rank);
  Task work{};
  work.kind = StageKind::kRowPass;
  work.stage = -1;
  work.row_tile = ticket * schedule.cluster_size + rank;
  work.has_tile = work.row_tile < norm.task_count;
  return work;
}

TILEPIPE_HOST_DEVICE int norm_flag(const Schedule& schedule, int task_number) {
  return schedule.flag_count + task_number;
}

/// The norm's tasks whose rows this task of the Schedule reads.
TILEPIPE_HOST_DEVICE FlagRange norm_flags(const Schedule& schedule, const NormSchedule& norm,
                                          const Task& work) {
  if (norm.task_count == 0 || work.stage > 0 || work.rows == 0) return {0, 0};
  const int first = work.row_tile * schedule.tile_tokens;
  return {norm_flag(schedule, first >> norm.row_shift),
          norm_flag(schedule, ((first + work.rows - 1) >> norm.row_shift) + 1)};
}

}  // namespace tilepipe
