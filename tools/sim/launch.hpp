// One GEMM kernel: clusters draw the tickets of a real schedule, and wait as the real ones do.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "plan/parallel_plan.hpp"
#include "plan/schedule.hpp"
#include "sim/node.hpp"
#include "sim/timeline.hpp"

namespace tilepipe::sim {

/// What all the steps of a call share.
struct World {
  Engine& engine;
  Node& node;
  Timeline* timeline;  ///< Null if none is kept.

  /// The slice ends now.
  void record(Slice slice) const;
};

/// Like LinkFlags.
struct FlagView {
  Latch* first = nullptr;  ///< Null where whole steps are ordered instead.
  std::int64_t per_row = 0;

  [[nodiscard]] Latch& at(int row_tile, std::int64_t block) const {
    return first[row_tile * per_row + block];
  }
};

struct Destination {
  int device = 0;
  Span columns = {};  ///< Of the stage's output.
  FlagView flags = {};
};

struct StageWiring {
  int layer = 0;  ///< Of the whole chain.
  /// Without one, the stage reads the stage before it.
  std::optional<FlagView> input = std::nullopt;
  std::vector<Destination> destinations = {};
};

struct Kernel {
  int device = 0;
  ChainShape shape = {};
  std::vector<StageWiring> stages = {};
  std::vector<FlagView> addends = {};
  bool takes_turns = false;  ///< As link_turn_ns() says.
};

/// It must outlive the engine's run: its last signals are still on their way when it ends.
class Launch {
 public:
  /// `running` counts it until its last tile has left.
  Launch(const World& world, Kernel kernel, const Plan& plan, Latch& running);

 private:
  /// The tasks of one ticket. The second has no tile in a cluster of one.
  using Tiles = std::array<Task, 2>;

  /// How far along K the input is published, and the flag that is missing there.
  struct Reach {
    int block;
    Latch* missing;
  };

  Process run_cluster(int cluster);
  Process store(int cluster, Tiles tiles, double epilogue_us);

  [[nodiscard]] Reach input_reach(const Tiles& tiles, int from_block);
  [[nodiscard]] Latch* missing_addend(const Tiles& tiles);
  [[nodiscard]] Span columns_of(const Task& work) const;
  /// The bytes of one tile that go to its destinations, or come from its addends.
  [[nodiscard]] double delivered_bytes(const Task& work) const;
  [[nodiscard]] double added_bytes(const Task& work) const;
  [[nodiscard]] double epilogue_us(const Task& work) const;
  /// Zero if the tiles cross no link.
  [[nodiscard]] double turn_us(const Tiles& tiles) const;
  /// The share of a tile that waits in shared memory while the math warps go on.
  [[nodiscard]] double buffered_share(const Task& work) const;
  /// Calls visit(destination, work, columns) for each part of the finished tiles that one takes.
  void for_each_delivery(const Tiles& tiles, const auto& visit) const;
  void send(const Tiles& tiles, double share, Latch& sent) const;
  void publish(const Tiles& tiles);
  void record(int cluster, const Task& work, std::string_view what, double begin_us) const;

  World world_;
  Kernel kernel_;
  Schedule schedule_;
  Latch& running_;
  std::vector<TaskCost> costs_;
  std::vector<Latch> flags_;
  std::vector<Latch> storing_;  ///< Whether each cluster's store warp is busy.
  int next_ticket_ = 0;
};

}  // namespace tilepipe::sim
