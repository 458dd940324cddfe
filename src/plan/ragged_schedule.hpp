// task() for work whose token tiles are not all alike: experts, and the GEMMs of a group.
//
// Both take their tile shapes from a Schedule, whose stages are never split, and are swapped only
// for MXFP8. Every token tile takes the same number of tickets in a stage: one for each
// strip of a cluster's columns.
#pragma once

#include <span>

#include "core/experts.hpp"
#include "plan/schedule.hpp"
#include "plan/tickets.hpp"

namespace tilepipe {

/// Each expert's sorted rows start at a multiple of this, so a store never reaches the next one's.
inline constexpr int kExpertRowStep = 8;
/// A task that combines has this many items, each some columns of one token.
inline constexpr int kCombineItems = 8;
inline constexpr int kCombineColumnStep = 256;
/// Their tensor maps must fit a launch's parameters.
inline constexpr int kMaxGroups = 64;

/// The token tiles that sweep one weight together.
struct alignas(16) RasterBand {
  int weight;  ///< The expert, or the GEMM of a group.
  int first_tile;
  int first_row;
  int rows;
};

/// Where a slot's token lies among the sorted rows. The row is -1 if the slot is skipped.
struct alignas(8) SlotPlace {
  int row;
  int row_tile;
};

/// The slots sorted by expert. It lies in the workspace, and is made where the ids are.
struct Routing {
  int* row_tiles;
  RasterBand* bands;  ///< One for each token tile.
  int* token_of_row;
  SlotPlace* places;
  int* counts;  ///< For a GPU that sorts with several blocks: each one's slots of each expert.
};

/// The stages of the Schedule, and after them the weighted sum if `combine_items` is not zero.
struct ExpertSchedule {
  Routing routing;
  int tokens;
  int top_k;
  int experts;
  int tile_rows;          ///< In a full token tile.
  int band_rows;          ///< In a full RasterBand.
  bool is_busiest_first;  ///< Otherwise experts lie in the order of their ids.
  int flags_per_tile;
  int combine_items;
  int item_columns;
  Divisor items_per_token;
};

struct GroupProblem {
  int first_ticket;
  int tokens;
  int column_tiles;
  int k_blocks;
  bool transposed;
};

struct GroupSchedule {
  int count;
  GroupProblem problems[kMaxGroups];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

/// The table's entry for token tile `tile` of an expert with `rows` slots.
TILEPIPE_HOST_DEVICE RasterBand band_of(const ExpertSchedule& schedule, const RasterBand& expert,
                                        int tile) {
  const int tiles = schedule.band_rows / schedule.tile_rows;
  const int before = tile / tiles * schedule.band_rows;
  return {expert.weight, expert.first_tile + tile / tiles * tiles, expert.first_row + before,
          smaller(expert.rows - before, schedule.band_rows)};
}

/// The tile that block `rank` takes for the band's ticket number `in_band`, with all of K.
TILEPIPE_HOST_DEVICE Task task_in_band(const Schedule& schedule, int stage, const RasterBand& band,
                                       int column_tiles, int k_blocks, int in_band, int rank) {
  const int tiles = ceil_div(band.rows, schedule.token_box_rows);
  const int strip = in_band / tiles;
  const int in_strip = in_band - strip * tiles;
  const int others = schedule.cluster_size - 1;
  const int first_column = schedule.cluster_size * strip;
  const bool shares_weights = schedule.stages[stage].plan.pairing == Pairing::kSharedWeights &&
                              (in_strip | others) < tiles && first_column + others < column_tiles;
  const int tile = shares_weights ? (in_strip & ~others) + rank : in_strip;
  Task work{};
  work.stage = stage;
  work.row_tile = band.first_tile + tile;
  work.column_tile = first_column + (shares_weights ? in_strip & others : rank);
  work.k_end = k_blocks;
  work.rows = smaller(band.rows - tile * schedule.token_box_rows, schedule.token_box_rows);
  work.weight_sharers = shares_weights ? others : 0;
  work.token_sharers = others - work.weight_sharers;
  work.needs_weights = work.has_tile = work.column_tile < column_tiles;
  work.is_finisher = true;
  work.weight = band.weight;
  work.first_row = band.first_row + tile * schedule.token_box_rows;
  return work;
}

TILEPIPE_HOST_DEVICE int ticket_count(const Schedule& schedule, const ExpertSchedule& experts,
                                      int row_tiles) {
  int count = ceil_div(experts.combine_items, kCombineItems * schedule.cluster_size);
  for (int stage = 0; stage < schedule.stage_count; ++stage)
    count += row_tiles * schedule.stages[stage].strips.value;
  return count;
}

/// The host starts workers for the most tickets that any routing needs.
TILEPIPE_HOST_DEVICE TicketRules rules_for_routing(const TicketRules& bounds,
                                                   const Schedule& schedule,
                                                   const ExpertSchedule& experts, int row_tiles) {
  return {bounds.scheduler, bounds.workers, ticket_count(schedule, experts, row_tiles),
          row_tiles * experts.flags_per_tile};
}

/// Tickets run through stages, then experts, then as in task(). A task that combines takes
/// the items from `first_row` on, of which it has `rows`.
TILEPIPE_HOST_DEVICE Task task(const Schedule& schedule, const ExpertSchedule& experts,
                               int row_tiles, int ticket, int rank) {
  for (int index = 0; index < schedule.stage_count; ++index) {
    const StageSchedule& stage = schedule.stages[index];
    if (ticket < row_tiles * stage.strips.value) {
      if (stage.plan.mixes_experts) {
        ticket = ticket % 2 == 0 ? ticket / 2 : row_tiles * stage.strips.value - 1 - ticket / 2;
      }
      const RasterBand band = experts.routing.bands[ticket / stage.strips];
      return task_in_band(schedule, index, band, stage.column_tiles, stage.k_blocks,
                          ticket - band.first_tile * stage.strips.value, rank);
    }
    ticket -= row_tiles * stage.strips.value;
  }
  Task work{};
  work.kind = StageKind::kCombine;
  work.stage = schedule.stage_count;
  work.first_row =
      smaller((ticket * schedule.cluster_size + rank) * kCombineItems, experts.combine_items);
  work.rows = smaller(experts.combine_items - work.first_row, kCombineItems);
  work.has_tile = work.rows > 0;
  return work;
}

/// The experts' last stage, which may also be a launch of its own.
struct WeightedSum {
  DType dtype;
  ConstMatrix results;  ///< The second layer's sorted rows.
  SlotPlace* places;
  Choices choices;
  Matrix out;
};

/// What one item of a combining task sums.
struct CombineItem {
  int token;
  int first_column;
  int columns;
  FlagRange column_tiles;  ///< Those of the stage before that it awaits, if that is in this launch.
};

TILEPIPE_HOST_DEVICE CombineItem combine_item(const Schedule& schedule,
                                              const ExpertSchedule& experts, int outputs,
                                              int number) {
  CombineItem item{number / experts.items_per_token, 0, 0, {0, 0}};
  item.first_column = (number - item.token * experts.items_per_token.value) * experts.item_columns;
  item.columns = smaller(outputs - item.first_column, experts.item_columns);
  if (schedule.stage_count > 0) {
    const Divisor& width = schedule.stages[schedule.stage_count - 1].tile_columns;
    item.column_tiles = {item.first_column / width,
                         (item.first_column + item.columns - 1) / width + 1};
  }
  return item;
}

/// The flags under the item's columns in a slot's token tile, which is -1 for a skipped slot.
TILEPIPE_HOST_DEVICE FlagRange combined_flags(const Schedule& schedule, const CombineItem& item,
                                              int row_tile) {
  if (row_tile < 0 || schedule.stage_count == 0) return {0, 0};
  const int first = tile_flag(schedule.stages[schedule.stage_count - 1], row_tile, 0);
  return {first + item.column_tiles.begin, first + item.column_tiles.end};
}

/// Tickets run through the GEMMs, then as in task().
TILEPIPE_HOST_DEVICE Task task(const Schedule& schedule, const GroupSchedule& groups, int ticket,
                               int rank) {
  int index = 0;
  for (int step = kMaxGroups / 2; step > 0; step /= 2) {
    if (index + step < groups.count && ticket >= groups.problems[index + step].first_ticket)
      index += step;
  }
  const GroupProblem& problem = groups.problems[index];
  const int strips = (problem.column_tiles + schedule.cluster_size - 1) >> schedule.cluster_shift;
  const int band_tiles = schedule.stages[0].plan.band_tiles;
  const int in_problem = ticket - problem.first_ticket;
  const int first_tile = in_problem / (strips * band_tiles) * band_tiles;
  const int first_row = first_tile * schedule.token_box_rows;
  const RasterBand band{index, first_tile, first_row,
                        smaller(problem.tokens - first_row, band_tiles * schedule.token_box_rows)};
  return task_in_band(schedule, 0, band, problem.column_tiles, problem.k_blocks,
                      in_problem - first_tile * strips, rank);
}

/// The shape of one token tile's work, which is what a plan for these must fit.
ChainShape tile_shape(const ExpertShape& shape);
/// Every group has a token, an input and an output.
ChainShape tile_shape(std::span<const ChainShape> groups);

/// Bounds that hold for any routing.
std::int64_t most_row_tiles(const ExpertShape& shape);
std::int64_t most_sorted_rows(const ExpertShape& shape);

/// The thread blocks with which a GPU sorts.
inline int route_blocks(std::int64_t slots) {
  return slots <= 4096 ? 1 : static_cast<int>(smaller(ceil_div(slots, 2048), 64));
}

inline constexpr int kExpertStages = 3;

/// One launch of `stage_count` stages: the two layers, then the weighted sum. The Schedule's counts
/// of tickets and flags are bounds. `routing` is left empty.
std::pair<Schedule, ExpertSchedule> make_schedule(const ExpertShape& shape, const Plan& plan,
                                                  int first_stage = 0,
                                                  int stage_count = kExpertStages);
/// One launch of up to kMaxGroups, with a plan that fits their tile_shape().
std::pair<Schedule, GroupSchedule> make_schedule(std::span<const ChainShape> groups,
                                                 const Plan& plan);

/// Sorts on the host. The GPU makes the same tables, but for the order of one expert's rows.
void route(const Choices& choices, const ExpertSchedule& schedule);

}  // namespace tilepipe
