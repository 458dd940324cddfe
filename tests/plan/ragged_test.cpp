// Plays the tickets of experts and groups in order, for random shapes, plans and routings.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "plan/planner.hpp"
#include "plan/ragged_schedule.hpp"
#include "random_plans.hpp"

namespace tilepipe {
namespace {

constexpr int kRaggedSeeds = 400;

Plan random_ragged_plan(Draw& draw, const ChainShape& tile) {
  Plan plan{.cluster_size = draw.between(1, 2), .stage_count = tile.layer_count};
  const bool is_swapped = traits(tile.main_loop()).swapping == Swapping::kAlways;
  if (is_swapped) plan.token_width = widest_token_tile(tile);
  for (int index = 0; index < tile.layer_count; ++index) {
    const int step = tile_width_step(tile.layers()[index]);
    plan.stages[index] = {
        .tile_width = is_swapped ? step : step * draw.between(1, kMaxTileWidth / step),
        .band_tiles = plan.cluster_size * draw.one_of({1, 2, 3, 8}),
        .pairing = draw.one_of({Pairing::kSharedWeights, Pairing::kSharedTokens}),
        .mixes_experts = draw.between(0, 1) == 1};
  }
  return plan;
}

/// A random shape and routing, sorted on the host into tables of just the promised sizes.
struct RoutedCase {
  explicit RoutedCase(Draw& draw)
      : shape{with_main_loop(
                  mlp_shape(draw.between(1, draw.one_of({3, 140, 500})), draw.between(1, 700),
                            draw.between(1, 500), Activation::kSilu, draw.one_in(2)),
                  random_main_loop(draw)),
              draw.one_of({1, 3, 8, 64}), draw.one_of({1, 2, 3, 9})},
        plan(draw.one_in(4)
                 ? choose_plan(shape, {kHopperSpec, machine_for("H100"), draw.one_of({1, 16, 132})})
                 : random_ragged_plan(draw, tile_shape(shape))),
        ids(shape.slots()),
        groups(most_row_tiles(shape)),
        token_of_row(most_sorted_rows(shape), -1),
        places(shape.slots()) {
    // In turn is the worst case for padding. The others crowd a few experts, or skip slots.
    const int style = draw.between(0, 3);
    for (int slot = 0; slot < shape.slots(); ++slot) {
      ids[slot] = style == 0   ? slot % shape.experts
                  : style == 1 ? draw.between(0, draw.between(0, shape.experts - 1)) / 4
                  : style == 2 ? draw.between(-1, shape.experts)
                               : (slot < shape.experts ? slot : 0);
    }
    route({.ids = {ids.data(), shape.chain.tokens, shape.top_k}}, launch(0, kExpertStages).second);
  }

  std::pair<Schedule, ExpertSchedule> launch(int first_stage, int stage_count) {
    auto both = make_schedule(shape, plan, first_stage, stage_count);
    both.second.routing = {&row_tiles, groups.data(), token_of_row.data(), places.data(), nullptr};
    return both;
  }

  ExpertShape shape;
  Plan plan;
  std::vector<int> ids;
  int row_tiles = -1;
  std::vector<RasterBand> groups;
  std::vector<int> token_of_row;
  std::vector<SlotPlace> places;
};

/// Both blocks of a cluster load half of one operand, so they must mean the same one.
void expect_partners_agree(const Task& one, const Task& other) {
  EXPECT_EQ(
      std::tie(one.stage, one.weight, one.k_end, one.weight_sharers, one.token_sharers),
      std::tie(other.stage, other.weight, other.k_end, other.weight_sharers, other.token_sharers));
  EXPECT_EQ(one.weight_sharers + one.token_sharers, 1);
  EXPECT_TRUE(one.has_tile);
  if (one.weight_sharers == 1) {
    EXPECT_EQ(one.column_tile, other.column_tile);
    EXPECT_TRUE(other.needs_weights);
  } else {
    EXPECT_EQ(std::tie(one.first_row, one.rows), std::tie(other.first_row, other.rows));
  }
}

TEST(Routing, GivesEverySlotItsOwnRowInATileOfItsExpert) {
  for (int seed = 0; seed < kRaggedSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Draw draw(seed);
    RoutedCase sorted(draw);
    const int tile_rows = sorted.launch(0, kExpertStages).second.tile_rows;
    ASSERT_LE(sorted.row_tiles, most_row_tiles(sorted.shape));
    std::set<int> rows;
    std::map<int, int> rows_in_group;
    for (int slot = 0; slot < sorted.shape.slots(); ++slot) {
      const auto [row, tile] = sorted.places[slot];
      if (sorted.ids[slot] < 0 || sorted.ids[slot] >= sorted.shape.experts) {
        ASSERT_EQ(std::pair(row, tile), std::pair(-1, -1));
        continue;
      }
      ASSERT_TRUE(rows.insert(row).second);
      ASSERT_LT(tile, sorted.row_tiles);
      ASSERT_EQ(sorted.token_of_row.at(row), slot / sorted.shape.top_k);
      const RasterBand& group = sorted.groups.at(tile);
      ASSERT_EQ(group.weight, sorted.ids[slot]);
      ASSERT_TRUE(group.first_row <= row && row < group.first_row + group.rows);
      ASSERT_EQ(tile - group.first_tile, (row - group.first_row) / tile_rows);
      ++rows_in_group[group.first_tile];
    }
    // Stores round a tile's rows up, and must stay off the next expert's and inside the workspace.
    int end = 0;
    int tiles = 0;
    for (const auto& [first_tile, count] : rows_in_group) {
      const RasterBand& group = sorted.groups[first_tile];
      ASSERT_EQ(std::tie(group.rows, group.first_row, first_tile), std::tie(count, end, tiles));
      end += round_up(count, kExpertRowStep);
      tiles += ceil_div(count, tile_rows);
    }
    EXPECT_LE(end, most_sorted_rows(sorted.shape));
    EXPECT_EQ(tiles, sorted.row_tiles);
  }
}

/// What the tickets so far have stored and published.
class ExpertPlayer {
 public:
  explicit ExpertPlayer(RoutedCase& sorted) : sorted_(sorted) {}

  void play(int first_stage, int stage_count) {
    std::tie(schedule_, experts_) = sorted_.launch(first_stage, stage_count);
    const TicketRules rules = rules_for_routing({}, schedule_, experts_, sorted_.row_tiles);
    ASSERT_LE(rules.ticket_count, schedule_.ticket_count);
    ASSERT_LE(rules.flag_count, schedule_.flag_count);
    flags_.clear();
    for (int ticket = 0; ticket < rules.ticket_count; ++ticket) {
      std::vector<Task> cluster(schedule_.cluster_size);
      for (int rank = 0; rank < schedule_.cluster_size; ++rank) {
        const Task& work = cluster[rank] =
            task(schedule_, experts_, sorted_.row_tiles, ticket, rank);
        if (work.kind == StageKind::kCombine) {
          combine(work);
        } else if (work.has_tile && work.stage > 0) {
          expect_awaited(input_flags(schedule_, work, 0, work.k_end), work.stage - 1, work.row_tile,
                         0, schedule_.stages[work.stage - 1].outputs);
        }
      }
      if (cluster[0].kind == StageKind::kCombine) continue;
      if (cluster.size() == 2) expect_partners_agree(cluster[0], cluster[1]);
      for (const Task& work : cluster) store(work);
    }
    // A flag that a launch counts as its own but never writes could grow stale.
    EXPECT_EQ(std::ssize(flags_), rules.flag_count);
    EXPECT_TRUE(flags_.empty() || flags_.rbegin()->first < rules.flag_count);
  }

  void expect_complete() const {
    std::int64_t column_tiles = 0;
    for (int layer = 0; layer < 2; ++layer) {
      const LayerShape& sizes = sorted_.shape.chain.layers()[layer];
      column_tiles += ceil_div(sizes.outputs, tile_columns(sorted_.plan.stages[layer], sizes));
    }
    EXPECT_EQ(std::ssize(stored_), column_tiles * sorted_.row_tiles);
    EXPECT_EQ(std::ranges::count(combined_columns_, outputs()), sorted_.shape.chain.tokens);
  }

 private:
  using Tile = std::tuple<int, int, int>;  // The stage, the token tile and the column tile.

  [[nodiscard]] int outputs() const {
    return static_cast<int>(sorted_.shape.chain.layers()[1].outputs);
  }

  void store(const Task& work) {
    if (!work.has_tile) return;
    ASSERT_LT(work.column_tile, schedule_.stages[work.stage].column_tiles);
    ASSERT_LT(work.row_tile, sorted_.row_tiles);
    const RasterBand& group = sorted_.groups.at(work.row_tile);
    const int before = (work.row_tile - group.first_tile) * experts_.tile_rows;
    EXPECT_EQ(std::tuple(work.weight, work.first_row, work.rows),
              std::tuple(group.weight, group.first_row + before,
                         std::min(group.rows - before, experts_.tile_rows)));
    const int layer = schedule_.first_layer + work.stage;
    EXPECT_TRUE(stored_.emplace(layer, work.row_tile, work.column_tile).second);
    if (const int flag = published_flag(schedule_, work); flag >= 0) {
      EXPECT_TRUE(flags_.emplace(flag, Tile{work.stage, work.row_tile, work.column_tile}).second);
    }
  }

  /// The range is just the tiles under these columns, and lower tickets have published them.
  void expect_awaited(FlagRange range, int stage, int row_tile, int begin, int end) const {
    const int width = schedule_.stages[stage].tile_columns.value;
    ASSERT_EQ(range.end - range.begin, ceil_div(end, width) - begin / width);
    for (int flag = range.begin; flag < range.end; ++flag) {
      ASSERT_TRUE(flags_.contains(flag));
      EXPECT_EQ(flags_.at(flag), Tile(stage, row_tile, begin / width + flag - range.begin));
    }
  }

  void combine(const Task& work) {
    for (int number = work.first_row; number < work.first_row + work.rows; ++number) {
      const CombineItem item = combine_item(schedule_, experts_, outputs(), number);
      ASSERT_EQ(combined_columns_.at(item.token), item.first_column);
      combined_columns_[item.token] += item.columns;
      for (int choice = 0; choice < experts_.top_k; ++choice) {
        const int row_tile = sorted_.places[item.token * experts_.top_k + choice].row_tile;
        const FlagRange range = combined_flags(schedule_, item, row_tile);
        if (row_tile < 0 || schedule_.stage_count == 0) {
          EXPECT_EQ(range.begin, range.end);
        } else {
          expect_awaited(range, schedule_.stage_count - 1, row_tile, item.first_column,
                         item.first_column + item.columns);
        }
      }
    }
  }

  RoutedCase& sorted_;
  Schedule schedule_ = {};
  ExpertSchedule experts_ = {};
  std::map<int, Tile> flags_;
  std::set<Tile> stored_;
  std::vector<int> combined_columns_ = std::vector<int>(sorted_.shape.chain.tokens);
};

TEST(ExpertTickets, DoEachTileOnceAndWaitOnlyOnLowerOnes) {
  for (int seed = 0; seed < kRaggedSeeds && !HasFailure(); ++seed) {
    Draw draw(seed);
    RoutedCase sorted(draw);
    SCOPED_TRACE(std::to_string(seed) + ": " + describe_case(sorted.shape.chain, sorted.plan));
    ASSERT_EQ(find_flaw(sorted.plan, sorted.shape), std::nullopt);
    const int stages = draw.one_in(4) ? 1 : kExpertStages;
    ExpertPlayer player(sorted);
    for (int first = 0; first < kExpertStages; first += stages) player.play(first, stages);
    player.expect_complete();
  }
}

TEST(GroupTickets, DoEachTileOnce) {
  for (int seed = 0; seed < kRaggedSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Draw draw(seed);
    std::vector<ChainShape> groups(draw.one_of({1, 2, 7, 33, kMaxGroups}));
    const int most_tokens = draw.one_of({9, 140, 900});
    for (ChainShape& group : groups) {
      group = {draw.between(1, most_tokens), 1, {{{draw.between(1, 900), draw.between(1, 700)}}}};
    }
    const Plan plan = draw.one_in(4) ? choose_plan(groups, {kHopperSpec, machine_for("H100"), 132})
                                     : random_ragged_plan(draw, tile_shape(groups));
    ASSERT_EQ(find_flaw(plan, groups), std::nullopt);
    const auto [schedule, problems] = make_schedule(groups, plan);
    const int width = plan.stages[0].tile_width;

    std::set<std::tuple<int, int, int>> stored;
    for (int ticket = 0; ticket < schedule.ticket_count; ++ticket) {
      if (plan.cluster_size == 2) {
        expect_partners_agree(task(schedule, problems, ticket, 0),
                              task(schedule, problems, ticket, 1));
      }
      for (int rank = 0; rank < plan.cluster_size; ++rank) {
        const Task work = task(schedule, problems, ticket, rank);
        if (!work.has_tile) continue;
        const ChainShape& group = groups.at(work.weight);
        ASSERT_TRUE(stored.emplace(work.weight, work.first_row, work.column_tile).second);
        ASSERT_TRUE(work.rows > 0 && work.first_row % kTileRows == 0);
        ASSERT_EQ(work.rows, std::min<std::int64_t>(group.tokens - work.first_row, kTileRows));
        ASSERT_LT(work.column_tile * width, group.layers()[0].outputs);
        ASSERT_EQ(work.k_end, ceil_div(group.layers()[0].inputs, kBlockK));
      }
    }
    std::int64_t tiles = 0;
    for (const ChainShape& group : groups) {
      tiles += ceil_div(group.tokens, kTileRows) * ceil_div(group.layers()[0].outputs, width);
    }
    EXPECT_EQ(std::ssize(stored), tiles);
  }
}

}  // namespace
}  // namespace tilepipe
