#include "sim/launch.hpp"

#include <algorithm>
#include <utility>

#include "plan/kernel_spec.hpp"

namespace tilepipe::sim {
namespace {

/// The chunk buffers through which the chain kernel's output leaves an SM.
constexpr double kStoreBufferBytes = 32 * 1024;
constexpr std::string_view kStoreSlice = "store";

Span overlap(const Span& a, const Span& b) {
  const std::int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

double bytes_of(const Task& work, const Span& columns) {
  return static_cast<double>(work.rows * columns.size() * kElementBytes);
}

/// The same columns as the stage writes them.
double output_bytes(const Schedule& schedule, const Task& work, const Span& columns) {
  if (!schedule.stages[work.stage].quantizes_output) return bytes_of(work, columns);
  const std::int64_t scale_bytes =
      ceil_div(columns.size(), kTokenScaleValues) * std::int64_t{sizeof(float)};
  return static_cast<double>(work.rows * (columns.size() + scale_bytes));
}

}  // namespace

void World::record(Slice slice) const {
  slice.end_us = engine.now_us();
  if (timeline != nullptr && slice.end_us > slice.begin_us) timeline->push_back(slice);
}

Launch::Launch(const World& world, Kernel kernel, const Plan& plan, Latch& running)
    : world_(world),
      kernel_(std::move(kernel)),
      schedule_(make_schedule(kernel_.shape, plan)),
      running_(running),
      flags_(schedule_.flag_count, Latch(1)),
      storing_(std::min(world.node.device().sms / plan.cluster_size, schedule_.ticket_count)) {
  const Machine& machine = world.node.device();
  for (int index = 0; index < schedule_.stage_count; ++index) {
    costs_.push_back(
        kHopperSpec.task_cost(machine, schedule_, index, kernel_.shape.layers()[index]));
    // Groups that are small enough to run in one wave read the weights from DRAM once.
    const StageSchedule& stage = schedule_.stages[index];
    const double in_group = std::min(schedule_.row_tiles, stage.plan.band_tiles);
    const double in_wave = std::min(schedule_.row_tiles, machine.sms / stage.column_tiles);
    costs_.back().block_demand.dram *= in_group / std::max(in_group, in_wave);
  }
  for (int cluster = 0; cluster < std::ssize(storing_); ++cluster) {
    running_.add();
    world_.engine.spawn(run_cluster(cluster));
  }
}

void Launch::for_each_delivery(const Tiles& tiles, const auto& visit) const {
  for (const Destination& destination : kernel_.stages[tiles[0].stage].destinations) {
    for (const Task& work : tiles) {
      if (!work.has_tile || !work.is_finisher) continue;
      const Span columns = overlap(columns_of(work), destination.columns);
      if (columns.size() > 0) visit(destination, work, columns);
    }
  }
}

Process Launch::run_cluster(int cluster) {
  Engine& engine = world_.engine;
  Node& node = world_.node;
  // Loads and the power limit bridge an epilogue, so its time is spread over the next main loop.
  double epilogue_end_us = 0;
  bool has_had_turn = !kernel_.takes_turns;
  while (next_ticket_ < schedule_.ticket_count) {
    Tiles tiles{};
    for (int rank = 0; rank < schedule_.cluster_size; ++rank) {
      tiles[rank] = task(schedule_, next_ticket_, rank);
    }
    ++next_ticket_;
    const Task& work = tiles[0];
    const TaskCost& cost = costs_[work.stage];
    const double linked_bytes =
        schedule_.cluster_size * (delivered_bytes(work) + added_bytes(work));
    const Demand block_demand =
        cost.block_demand + node.traffic(linked_bytes / (work.k_end - work.k_begin));

    Latch busy;
    double loaded = work.k_begin;  // The K block that the weights have reached.
    for (int block = work.k_begin; block < work.k_end;) {
      const double begin_us = engine.now_us();
      const Reach reach = input_reach(tiles, block);
      const bool waits = reach.block == block;
      // While it waits, its weights fill the ring.
      const double wanted =
          std::min<double>(work.k_end, waits ? block + cost.ring_blocks : reach.block);
      const double fetched = std::max(0.0, wanted - loaded);
      loaded += fetched;
      Demand demand = (reach.block - block) * block_demand;
      demand.dram = fetched * block_demand.dram;
      if (waits) {
        node.compute(kernel_.device, fetched * cost.block_us, demand, busy);
        co_await reach.missing->wait();
      } else {
        const double owed_us = std::max(0.0, std::exchange(epilogue_end_us, 0) - begin_us);
        node.compute(kernel_.device, (reach.block - block) * cost.block_us + owed_us, demand, busy);
        co_await busy.wait();
      }
      record(cluster, work, waits ? "waiting" : "main_loop", begin_us);
      block = reach.block;
    }

    const double multiplied_us = engine.now_us();
    while (Latch* missing = missing_addend(tiles)) co_await missing->wait();
    record(cluster, work, "reduction", multiplied_us);

    const double summed_us = engine.now_us();
    epilogue_end_us = summed_us + epilogue_us(work);
    co_await storing_[cluster].wait();
    if (const double wait_us = has_had_turn ? 0 : turn_us(tiles); wait_us > 0) {
      has_had_turn = true;
      co_await engine.sleep(cluster * schedule_.cluster_size * wait_us);
    }
    send(tiles, 1 - buffered_share(work), busy);
    co_await busy.wait();
    record(cluster, work, "held_by_link", summed_us);

    storing_[cluster].add();
    engine.spawn(store(cluster, tiles, epilogue_end_us - engine.now_us()));
  }
  co_await storing_[cluster].wait();
  running_.arrive(engine);
}

Process Launch::store(int cluster, Tiles tiles, double epilogue_us) {
  Engine& engine = world_.engine;
  const Machine& machine = world_.node.device();
  const double begin_us = engine.now_us();
  Latch sent;
  send(tiles, buffered_share(tiles[0]), sent);
  co_await engine.sleep(epilogue_us);
  co_await sent.wait();

  bool signals_a_peer = false;
  for_each_delivery(tiles, [&](const Destination& to, const Task&, const Span&) {
    signals_a_peer |= to.flags.first != nullptr && world_.node.is_remote(kernel_.device, to.device);
  });
  if (signals_a_peer) co_await engine.sleep(machine.links->fence_us);
  record(cluster, tiles[0], kStoreSlice, begin_us);
  storing_[cluster].arrive(engine);

  const double local_us = tiles[0].is_finisher ? machine.signal_us : machine.split_us;
  co_await engine.sleep(signals_a_peer ? machine.links->latency_us : local_us);
  publish(tiles);
}

Launch::Reach Launch::input_reach(const Tiles& tiles, int from_block) {
  Reach reach{tiles[0].k_end, nullptr};
  const std::optional<FlagView>& linked = kernel_.stages[tiles[0].stage].input;
  for (const Task& work : tiles) {
    if (work.rows == 0) continue;
    if (linked) {
      const int per_block = schedule_.block_k / kLinkColumns;
      const std::int64_t count = ceil_div(kernel_.shape.layers()[work.stage].inputs, kLinkColumns);
      for (int index = from_block * per_block;
           linked->first != nullptr && index < smaller(count, reach.block * per_block); ++index) {
        if (Latch& flag = linked->at(work.row_tile, index); !flag.is_open())
          reach = {index / per_block, &flag};
      }
      continue;
    }
    const FlagRange range = input_flags(schedule_, work, from_block, work.k_end);
    for (int flag = range.begin; flag < range.end; ++flag) {
      if (flags_[flag].is_open()) continue;
      const int block = std::max(from_block, blocks_before_flag(schedule_, work, flag));
      if (block < reach.block) reach = {block, &flags_[flag]};
      break;
    }
  }
  return reach;
}

Latch* Launch::missing_addend(const Tiles& tiles) {
  for (const Task& work : tiles) {
    const FlagRange pieces = addend_flags(schedule_, work);
    for (int flag = pieces.begin; flag < pieces.end; ++flag) {
      if (!flags_[flag].is_open()) return &flags_[flag];
    }
    if (!work.has_tile || added_bytes(work) == 0) continue;
    const FlagRange blocks = link_blocks(schedule_, work);
    for (const FlagView& addend : kernel_.addends) {
      for (int block = blocks.begin; addend.first != nullptr && block < blocks.end; ++block) {
        if (Latch& flag = addend.at(work.row_tile, block); !flag.is_open()) return &flag;
      }
    }
  }
  return nullptr;
}

Span Launch::columns_of(const Task& work) const {
  const StageSchedule& stage = schedule_.stages[work.stage];
  const std::int64_t width = stage.tile_columns.value;
  return overlap({work.column_tile * width, (work.column_tile + 1) * width}, {0, stage.outputs});
}

double Launch::delivered_bytes(const Task& work) const {
  double bytes = 0;
  for_each_delivery({work}, [&](const Destination&, const Task&, const Span& columns) {
    bytes += output_bytes(schedule_, work, columns);
  });
  return bytes;
}

double Launch::added_bytes(const Task& work) const {
  if (!work.is_finisher || work.stage + 1 < schedule_.stage_count) return 0;
  return static_cast<double>(kernel_.addends.size()) * bytes_of(work, columns_of(work));
}

double Launch::epilogue_us(const Task& work) const {
  const TaskCost& cost = costs_[work.stage];
  if (!work.is_finisher) return cost.partial_store_us;
  const double further_copies =
      std::max(0.0, delivered_bytes(work) - output_bytes(schedule_, work, columns_of(work)));
  const Machine& machine = world_.node.device();
  // The loader reads each addend's flags before its data, which takes a round trip every time.
  const double addends = added_bytes(work) > 0 ? static_cast<double>(kernel_.addends.size()) : 0;
  return cost.output_us + work.split * cost.partial_load_us + addends * machine.load_us +
         transfer_us(added_bytes(work) + further_copies, machine.sm_load_gb_per_s);
}

double Launch::turn_us(const Tiles& tiles) const {
  bool crosses_link = false;
  for_each_delivery(tiles, [&](const Destination& to, const Task&, const Span&) {
    crosses_link |= world_.node.is_remote(kernel_.device, to.device);
  });
  const Machine& machine = world_.node.device();
  return crosses_link
             ? link_turn_ns(schedule_, tiles[0].stage, machine.sms, link_gb_per_s(machine)) / 1e3
             : 0;
}

double Launch::buffered_share(const Task& work) const {
  return kStoreBufferBytes /
         std::max(kStoreBufferBytes, output_bytes(schedule_, work, columns_of(work)));
}

void Launch::send(const Tiles& tiles, double share, Latch& sent) const {
  for_each_delivery(tiles, [&](const Destination& to, const Task& work, const Span& columns) {
    if (!world_.node.is_remote(kernel_.device, to.device)) return;
    world_.node.send(kernel_.device, to.device, share * output_bytes(schedule_, work, columns),
                     Node::Mover::kSms, sent);
  });
}

void Launch::publish(const Tiles& tiles) {
  for (const Task& work : tiles) {
    if (const int flag = published_flag(schedule_, work); flag >= 0)
      flags_[flag].arrive(world_.engine);
  }
  for_each_delivery(tiles, [&](const Destination& to, const Task& work, const Span& columns) {
    if (to.flags.first == nullptr) return;
    for (std::int64_t column = columns.begin; column < columns.end; column += kLinkColumns) {
      to.flags.at(work.row_tile, (column - to.columns.begin) / kLinkColumns).arrive(world_.engine);
    }
  });
}

void Launch::record(int cluster, const Task& work, std::string_view what, double begin_us) const {
  world_.record({kernel_.device, cluster, what == kStoreSlice, what,
                 kernel_.stages[work.stage].layer, begin_us});
}

}  // namespace tilepipe::sim
