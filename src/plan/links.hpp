// How the stages of one launch exchange tiles with launches on other devices.
//
// Data and flags lie in the reader's memory, so it polls locally. A flag covers kTileRows tokens
// and kLinkColumns columns, whatever tiles its writer uses, and is published with the call's epoch.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/passes.hpp"
#include "plan/schedule.hpp"

namespace tilepipe {

inline constexpr int kMaxDevices = 8;
inline constexpr int kLinkColumns = kBlockK;
/// In all stages of one launch.
inline constexpr int kMaxOutlets = 24;

/// One device's view of the current call, in its own memory.
struct LinkHeader {
  /// The same on all devices. It is moved on before the call's first launch.
  std::uint32_t epoch;
  /// Equals the epoch once a wait of this call has given up. Later tiles are then NaN at once.
  std::uint32_t abandoned;
};

/// The flags of a matrix, from its first token and column on.
struct LinkFlags {
  std::uint32_t* first = nullptr;  ///< Null where whole steps are ordered instead.
  int per_row = 0;

  [[nodiscard]] TILEPIPE_HOST_DEVICE std::uint32_t* row(int row_tile) const {
    return first == nullptr ? nullptr : first + std::int64_t{row_tile} * per_row;
  }
};

struct Inlet {
  ConstMatrix values = {};
  LinkFlags flags = {};
  TokenScales scales = {};  ///< With data, the values are FP8.
};

/// Takes a stage's columns from `first_column` on, which is a multiple of kLinkColumns. A row's
/// last 16 bytes may be written in full.
struct Outlet {
  Matrix values = {};
  LinkFlags flags = {};
  int first_column = 0;
  TokenScales scales = {};  ///< With data, the values are FP8. Both start at `first_column`.
};

struct StageLinks {
  /// With no data, the stage reads what the stage before it wrote.
  Inlet input = {};
  /// With none, only the next stage reads its output.
  std::vector<Outlet> outlets = {};
  bool crosses_link = false;  ///< Some outlet does.
};

/// All matrices have aligned rows (core/view.hpp).
struct Links {
  LinkHeader* header = nullptr;
  int device = 0;  ///< For reports.
  std::array<StageLinks, kMaxLayers> stages = {};
  /// Up to kMaxDevices. The last stage adds them in order, ahead of its bias and activation.
  std::vector<Inlet> addends = {};
  double link_gb_per_s = 0;
};

/// Blocks finish their tiles together, and would all wait for the link while it drains them. So
/// each holds its first tile back by so much more than the block before it. They then stay out of
/// step, and each has the link to itself. With under two waves of tiles there is nothing to gain.
inline int link_turn_ns(const Schedule& schedule, int index, int blocks, double link_gb_per_s) {
  const StageSchedule& stage = schedule.stages[index];
  if (link_gb_per_s == 0 || std::int64_t{schedule.row_tiles} * stage.column_tiles < 2 * blocks)
    return 0;
  const auto bytes = smaller(schedule.tokens, kTileRows) * stage.tile_columns.value *
                     (stage.quantizes_output ? 1 : kElementBytes);
  return static_cast<int>(static_cast<double>(bytes) / link_gb_per_s);
}

/// The blocks of kLinkColumns that the task's tile covers.
TILEPIPE_HOST_DEVICE FlagRange link_blocks(const Schedule& schedule, const Task& work) {
  const StageSchedule& stage = schedule.stages[work.stage];
  const int per_tile = stage.tile_columns.value / kLinkColumns;
  return {work.column_tile * per_tile,
          smaller((work.column_tile + 1) * per_tile, ceil_div(stage.outputs, kLinkColumns))};
}

/// Those of them that an outlet takes, numbered from its own first one.
TILEPIPE_HOST_DEVICE FlagRange outlet_blocks(const Schedule& schedule, const Task& work,
                                             int first_block, int block_count) {
  const FlagRange blocks = link_blocks(schedule, work);
  return {blocks.begin - smaller(blocks.begin, first_block),
          smaller(blocks.end - first_block, block_count)};
}

}  // namespace tilepipe
