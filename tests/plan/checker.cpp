#include "plan/checker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string_view>

namespace tilepipe {
namespace {

struct BrokenRule : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// How a stage has to be cut, worked out from the shape and not from the schedule's counts.
struct Grid {
  int outputs;
  int tile_columns;
  int column_tiles;
  int k_blocks;
  int splits;
  bool gated;
  std::vector<const Task*> pieces = {};

  const Task*& piece(int row_tile, int column_tile, int split) {
    return pieces[(row_tile * column_tiles + column_tile) * splits + split];
  }
};

class Checker {
 public:
  Checker(const ChainShape& shape, const Schedule& schedule, std::span<const Task> tasks)
      : schedule_(schedule),
        tasks_(tasks),
        tokens_(static_cast<int>(shape.tokens)),
        row_tiles_(ceil_div(tokens_, schedule.tile_tokens)),
        block_k_(block_k(shape.main_loop())),
        publishers_(schedule.flag_count) {
    for (int index = 0; index < schedule.stage_count; ++index) {
      const LayerShape& layer = shape.layers()[schedule.first_layer + index];
      const StagePlan& plan = schedule.stages[index].plan;
      const auto outputs = static_cast<int>(layer.outputs);
      const int columns = tile_columns(plan, layer);
      Grid grid{
          outputs,     columns,    ceil_div(outputs, columns), static_cast<int>(k_blocks(layer)),
          plan.splits, layer.gated};
      grid.pieces.resize(static_cast<std::size_t>(row_tiles_) * grid.column_tiles * grid.splits);
      grids_.push_back(std::move(grid));
    }
  }

  /// Each step relies on those before it.
  void run() {
    for (const Task& work : tasks_) place(work);
    for (int stage = 0; stage < schedule_.stage_count; ++stage) check_coverage(stage);
    for (const Task& work : tasks_) check_cluster(work);
    for (const Task& work : tasks_) claim_flag(work);
    // An unused flag would not be rewritten, and one day would hold the current epoch.
    if (std::ranges::count(publishers_, nullptr) > 0) throw BrokenRule("a flag has no publisher");
    for (const Task& work : tasks_) claim_partial_area(work);
    for (const Task& work : tasks_) check_inputs(work);
    for (const Task& work : tasks_) check_addends(work);
  }

 private:
  [[nodiscard]] int index_of(const Task& work) const {
    return static_cast<int>(&work - tasks_.data());
  }
  [[nodiscard]] int ticket_of(const Task& work) const {
    return index_of(work) / schedule_.cluster_size;
  }
  [[nodiscard]] int rank_of(const Task& work) const {
    return index_of(work) % schedule_.cluster_size;
  }

  void require(bool holds, const Task& work, std::string_view complaint) const {
    if (holds) return;
    throw BrokenRule(fmt::format("ticket {} rank {} (layer {}, tile ({}, {}), K piece {}) {}",
                                 ticket_of(work), rank_of(work), schedule_.first_layer + work.stage,
                                 work.row_tile, work.column_tile, work.split, complaint));
  }

  void place(const Task& work) {
    require(work.stage >= 0 && work.stage < schedule_.stage_count, work, "is in no stage");
    Grid& grid = grids_[work.stage];
    require(
        work.row_tile >= 0 && work.column_tile >= 0 && work.split >= 0 && work.split < grid.splits,
        work, "is out of range");
    const int rows =
        std::clamp(tokens_ - work.row_tile * schedule_.tile_tokens, 0, schedule_.tile_tokens);
    const bool has_columns = work.column_tile < grid.column_tiles;
    require(work.rows == rows && rows <= schedule_.token_box_rows &&
                work.needs_weights == has_columns && work.has_tile == (rows > 0 && has_columns),
            work, "has the wrong extent");
    require(work.k_begin < work.k_end, work, "has no K block");
    require(work.is_finisher == (work.split + 1 == grid.splits), work, "has the wrong role");
    if (!work.has_tile) return;
    const Task*& piece = grid.piece(work.row_tile, work.column_tile, work.split);
    require(piece == nullptr, work, "repeats another task");
    piece = &work;
  }

  void check_coverage(int stage) {
    const Grid& grid = grids_[stage];
    if (std::ranges::count(grid.pieces, nullptr) > 0) {
      throw BrokenRule(
          fmt::format("a tile of layer {} lacks a task", schedule_.first_layer + stage));
    }
    int k_next = 0;
    for (const Task* piece : grid.pieces) {
      require(piece->k_begin == k_next && (!piece->is_finisher || piece->k_end == grid.k_blocks),
              *piece, "skips or repeats a K block");
      k_next = piece->is_finisher ? 0 : piece->k_end;
    }
  }

  void check_cluster(const Task& work) const {
    const int rank = rank_of(work);
    const auto cluster = tasks_.subspan(index_of(work) - rank, schedule_.cluster_size);
    // The blocks fill each other's rings, so they must take the same slots.
    const Task& first = cluster.front();
    require(work.stage == first.stage && work.split == first.split &&
                work.k_begin == first.k_begin && work.k_end == first.k_end,
            work, "is out of step with its cluster");
    const auto shares = [&](int Task::*partner, int Task::*tile) {
      if (work.*partner < 0 || work.*partner >= schedule_.cluster_size) return false;
      const Task& other = cluster[rank ^ work.*partner];
      return other.*partner == work.*partner && other.*tile == work.*tile;
    };
    require(shares(&Task::weight_sharers, &Task::column_tile), work,
            "disagrees with its partner on the weights");
    require(shares(&Task::token_sharers, &Task::row_tile), work,
            "disagrees with its partner on the tokens");
  }

  void claim_flag(const Task& work) {
    const int flag = published_flag(schedule_, work);
    if (flag == -1) return;
    require(flag >= 0 && flag < schedule_.flag_count, work, "publishes a flag out of range");
    require(publishers_[flag] == nullptr, work, "publishes another task's flag");
    publishers_[flag] = &work;
  }

  void claim_partial_area(const Task& work) {
    if (!work.has_tile || work.is_finisher) return;
    const Grid& grid = grids_[work.stage];
    const int begin = partial_offset(schedule_, work, work.split);
    const int floats = schedule_.partial_rows * schedule_.stages[work.stage].product_width;
    require(floats >= work.rows * grid.tile_columns * (grid.gated ? 2 : 1), work,
            "has too little room for its sums");
    require(begin >= 0 && begin <= schedule_.partial_floats - floats, work,
            "stores its sums out of range");
    const auto next = partial_begin_by_end_.upper_bound(begin);
    require(next == partial_begin_by_end_.end() || next->second >= begin + floats, work,
            "stores its sums over another task's");
    partial_begin_by_end_.emplace(begin + floats, begin);
  }

  void check_wait(const Task& work, int flag, const Task* wanted) const {
    require(flag >= 0 && flag < schedule_.flag_count && publishers_[flag] == wanted, work,
            "waits for the wrong flag");
    require(ticket_of(*wanted) < ticket_of(work), work, "waits for a ticket that is not lower");
  }

  void check_input_range(const Task& work, int k_begin, int k_end) {
    Grid& source = grids_[work.stage - 1];
    const int first = k_begin * block_k_ / source.tile_columns;
    const int end = ceil_div(std::min(k_end * block_k_, source.outputs), source.tile_columns);
    const FlagRange flags = input_flags(schedule_, work, k_begin, k_end);
    require(flags.end - flags.begin == end - first, work, "waits for more or less than it reads");
    for (int column = first; column < end; ++column) {
      const int flag = flags.begin + column - first;
      check_wait(work, flag, source.piece(work.row_tile, column, source.splits - 1));
      const int unread_columns =
          column * source.tile_columns - blocks_before_flag(schedule_, work, flag) * block_k_;
      require(unread_columns >= 0 && unread_columns < block_k_, work,
              "miscounts the K blocks before a flag");
    }
  }

  /// A block without a tile still loads tokens for its partner, so it waits too.
  void check_inputs(const Task& work) {
    if (work.stage == 0 || work.rows == 0) {
      const FlagRange flags = input_flags(schedule_, work, work.k_begin, work.k_end);
      return require(flags.begin == flags.end, work, "waits for an input that it does not read");
    }
    check_input_range(work, work.k_begin, work.k_end);
    for (int k = work.k_begin; k < work.k_end; ++k) check_input_range(work, k, k + 1);
  }

  void check_addends(const Task& work) {
    Grid& grid = grids_[work.stage];
    const FlagRange flags = addend_flags(schedule_, work);
    const int addends = work.has_tile && work.is_finisher ? grid.splits - 1 : 0;
    require(flags.end - flags.begin == addends, work, "adds the wrong number of pieces");
    for (int split = 0; split < addends; ++split) {
      const Task* piece = grid.piece(work.row_tile, work.column_tile, split);
      check_wait(work, flags.begin + split, piece);
      require(partial_offset(schedule_, work, split) == partial_offset(schedule_, *piece, split),
              work, "reads a piece's sums from the wrong place");
    }
  }

  const Schedule& schedule_;
  std::span<const Task> tasks_;
  int tokens_;
  int row_tiles_;
  int block_k_;
  std::vector<Grid> grids_;
  std::vector<const Task*> publishers_;
  std::map<int, int> partial_begin_by_end_;
};

}  // namespace

std::vector<Task> list_tasks(const Schedule& schedule) {
  std::vector<Task> tasks;
  for (int ticket = 0; ticket < schedule.ticket_count; ++ticket) {
    for (int rank = 0; rank < schedule.cluster_size; ++rank) {
      tasks.push_back(task(schedule, ticket, rank));
    }
  }
  return tasks;
}

std::optional<std::string> check_tasks(const ChainShape& shape, const Schedule& schedule,
                                       std::span<const Task> tasks) {
  try {
    Checker(shape, schedule, tasks).run();
  } catch (const BrokenRule& broken) {
    return broken.what();
  }
  return std::nullopt;
}

std::optional<std::string> check_plan(const Plan& plan, const ChainShape& shape) {
  const auto check_launch = [&](int first_layer, int layer_count) {
    const Schedule schedule = make_schedule(shape, plan, first_layer, layer_count);
    return check_tasks(shape, schedule, list_tasks(schedule));
  };
  std::optional<std::string> complaint = find_flaw(plan, shape);
  if (!complaint) complaint = check_launch(0, shape.layer_count);
  for (int layer = 0; layer < shape.layer_count && !complaint; ++layer) {
    complaint = check_launch(layer, 1);
  }
  return complaint;
}

}  // namespace tilepipe
