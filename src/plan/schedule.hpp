// A plan applied to a shape, and task(): the one function from a ticket to its work. The kernels,
// the CPU back end, the cost model and the plan checker all call it.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"
#include "plan/plan.hpp"

namespace tilepipe {

/// The most workspace that a plan's split-K partials may take.
inline constexpr std::int64_t kMaxPartialBytes = std::int64_t{48} << 20;

/// The most blocks in a cluster, which has a power of two. task() takes any. The kernel's loaders
/// are compiled for this bound, which at 2 makes their turns constants.
inline constexpr int kMaxClusterSize = 2;

enum class StageKind : std::uint8_t {
  kGemm,
  kRowPass,  ///< Normalises or quantises rows of x (norm_schedule.hpp).
  kCombine,  ///< Adds up each token's weighted results from its experts (ragged_schedule.hpp).
};

/// A GEMM stage.
struct StageSchedule {
  StagePlan plan;
  int outputs;
  Divisor tile_columns;  ///< Output columns in a tile.
  int column_tiles;
  Divisor strips;  ///< Of a cluster's worth of column tiles.
  int flags_per_row;
  int product_width;
  int k_blocks;
  Divisor splits;
  Divisor split_tickets;  ///< Tickets in one piece of K.
  Divisor band_tickets;   ///< Tickets in a full raster band: the token tiles that sweep together.
  Divisor strip_tickets;  ///< Tickets in one strip of a full band.
  Divisor last_strip_tickets;
  int first_ticket;
  int first_tile_flag;
  int first_partial_flag;
  int first_partial_float;
  bool has_tile_flags;  ///< The next stage of this launch awaits its tiles by them.
  bool quantizes_output;
};

/// The stages of one launch. Tickets are in dependency order: a task waits only on lower ones.
struct Schedule {
  int tokens;
  int tile_tokens;
  int row_tiles;
  int cluster_size;
  int ticket_count;
  int flag_count;
  int token_box_rows;
  int partial_rows;
  int partial_floats;
  int first_layer;
  int stage_count;
  int block_k;                 ///< The values in a K block.
  int token_row_bytes;         ///< One token's part of a K block.
  std::uint8_t cluster_shift;  ///< The base-2 logarithm of `cluster_size`.
  bool is_swapped;
  MainLoop main_loop;
  StageSchedule stages[kMaxLayers];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

/// One K range of one tile, or some rows of a stage of another kind.
struct Task {
  int stage;  ///< Among the GEMMs. A pass before them has -1, and one after them their count.
  int row_tile;
  int column_tile;
  int split;
  int k_begin;  ///< In K blocks.
  int k_end;
  int rows;  ///< Tokens that it loads; zero beyond the last token tile.
  /// The cluster's other blocks that have the same weights, or tokens: all of them or none.
  int weight_sharers;
  int token_sharers;
  bool needs_weights;
  /// False for a spare block of a cluster, which only loads its share of the common operand.
  bool has_tile;
  bool is_finisher;
  StageKind kind;
  int weight;  ///< These two only for experts and groups (ragged_schedule.hpp).
  int first_row;
};

/// The schedule of `layer_count` layers from `first_layer` on. The plan must have no flaw.
Schedule make_schedule(const ChainShape& shape, const Plan& plan, int first_layer, int layer_count);

/// The whole chain as one launch.
inline Schedule make_schedule(const ChainShape& shape, const Plan& plan) {
  return make_schedule(shape, plan, 0, shape.layer_count);
}

/// The work of block `rank` of the cluster that holds `ticket`.
///
/// Tickets run through stages, then pieces of K, then raster bands of token tiles, then columns,
/// and fastest through the band's token tiles.
TILEPIPE_HOST_DEVICE Task task(const Schedule& schedule, int ticket, int rank) {
  Task work{};
  while (work.stage + 1 < schedule.stage_count &&
         ticket >= schedule.stages[work.stage + 1].first_ticket) {
    ++work.stage;
  }
  const StageSchedule& stage = schedule.stages[work.stage];
  const StagePlan& plan = stage.plan;

  const int in_stage = ticket - stage.first_ticket;
  work.split = in_stage / stage.split_tickets;
  const int in_split = in_stage - work.split * stage.split_tickets.value;
  const int band = in_split / stage.band_tickets;
  const int in_band = in_split - band * stage.band_tickets.value;
  const int first_row = band * plan.band_tiles;
  const Divisor strip_tickets = plan.band_tiles <= schedule.row_tiles - first_row
                                    ? stage.strip_tickets
                                    : stage.last_strip_tickets;
  // A strip is a cluster's worth of columns. It takes a ticket for each token tile.
  const int strip = in_band / strip_tickets;
  const int in_strip = in_band - strip * strip_tickets.value;

  const int others = schedule.cluster_size - 1;
  const auto take = [&](int row, int column, Pairing pairing) {
    work.row_tile = first_row + row;
    work.column_tile = schedule.cluster_size * strip + column;
    work.weight_sharers = pairing == Pairing::kSharedWeights ? others : 0;
    work.token_sharers = others - work.weight_sharers;
  };
  const bool shares_weights = others > 0 && plan.pairing == Pairing::kSharedWeights;
  const int columns_left = stage.column_tiles - schedule.cluster_size * strip;
  if (shares_weights && columns_left == 1) {
    take(schedule.cluster_size * in_strip + rank, 0, Pairing::kSharedWeights);
  } else if (shares_weights && columns_left > others && (in_strip | others) < strip_tickets.value) {
    take((in_strip & ~others) + rank, in_strip & others, Pairing::kSharedWeights);
  } else {  // Also for the token tiles and columns that are too few to fill a cluster.
    take(in_strip, rank, Pairing::kSharedTokens);
  }

  const int even_blocks = stage.k_blocks - plan.finisher_lead;
  work.is_finisher = work.split + 1 == plan.splits;
  work.k_begin = work.split * even_blocks / stage.splits;
  work.k_end = work.is_finisher ? stage.k_blocks : (work.split + 1) * even_blocks / stage.splits;
  work.rows =
      work.row_tile < schedule.row_tiles
          ? smaller(schedule.tokens - work.row_tile * schedule.tile_tokens, schedule.tile_tokens)
          : 0;
  work.needs_weights = work.column_tile < stage.column_tiles;
  work.has_tile = work.rows > 0 && work.needs_weights;
  return work;
}

/// The flag of a finished tile. A token tile's flags are adjacent, in column order.
TILEPIPE_HOST_DEVICE int tile_flag(const StageSchedule& stage, int row_tile, int column_tile) {
  return stage.first_tile_flag + row_tile * stage.flags_per_row + column_tile;
}

/// Numbers the pieces that hand their partials to a finisher. One tile's are adjacent.
TILEPIPE_HOST_DEVICE int partial_index(const StageSchedule& stage, const Task& work, int split) {
  return (work.row_tile * stage.column_tiles + work.column_tile) * (stage.plan.splits - 1) + split;
}

TILEPIPE_HOST_DEVICE int partial_flag(const StageSchedule& stage, const Task& work, int split) {
  return stage.first_partial_flag + partial_index(stage, work, split);
}

/// Where a piece's FP32 partials start in the workspace's partial area.
TILEPIPE_HOST_DEVICE int partial_offset(const Schedule& schedule, const Task& work, int split) {
  const StageSchedule& stage = schedule.stages[work.stage];
  return stage.first_partial_float +
         partial_index(stage, work, split) * schedule.partial_rows * stage.product_width;
}

/// The flag that the task publishes when done, or -1: a launch's last tiles have no reader.
TILEPIPE_HOST_DEVICE int published_flag(const Schedule& schedule, const Task& work) {
  const StageSchedule& stage = schedule.stages[work.stage];
  if (!work.has_tile) return -1;
  if (!work.is_finisher) return partial_flag(stage, work, work.split);
  if (!stage.has_tile_flags) return -1;
  return tile_flag(stage, work.row_tile, work.column_tile);
}

/// A run of flags.
struct FlagRange {
  int begin;
  int end;
};

/// The tiles of the stage before that the task's K blocks [k_begin, k_end) read.
TILEPIPE_HOST_DEVICE FlagRange input_flags(const Schedule& schedule, const Task& work, int k_begin,
                                           int k_end) {
  if (work.stage == 0 || work.rows == 0) return {0, 0};
  const StageSchedule& source = schedule.stages[work.stage - 1];
  const int first = tile_flag(source, work.row_tile, 0);
  return {first + k_begin * schedule.block_k / source.tile_columns,
          first + smaller((k_end * schedule.block_k - 1) / source.tile_columns + 1,
                          source.column_tiles)};
}

/// How many K blocks of the task's input lie wholly in the tiles before `flag`.
TILEPIPE_HOST_DEVICE int blocks_before_flag(const Schedule& schedule, const Task& work, int flag) {
  const StageSchedule& source = schedule.stages[work.stage - 1];
  return (flag - tile_flag(source, work.row_tile, 0)) * source.tile_columns.value /
         schedule.block_k;
}

/// The pieces whose partials the task adds to its accumulators.
TILEPIPE_HOST_DEVICE FlagRange addend_flags(const Schedule& schedule, const Task& work) {
  if (!work.is_finisher || !work.has_tile) return {0, 0};
  const int first = partial_flag(schedule.stages[work.stage], work, 0);
  return {first, first + work.split};
}

}  // namespace tilepipe
