// Explores every interleaving of small launches, one after the other on one signal slot. Tickets,
// epochs, tasks and flags come from the library's own code; a tile is just its launch's number.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include "plan/schedule.hpp"
#include "plan/tickets.hpp"

namespace tilepipe {
namespace {

constexpr int kFlags = 8;
constexpr int kMaxWorkers = 4;

/// What outlives a launch.
struct Memory {
  std::uint64_t counter = 0;
  std::uint32_t abandoned = 0;
  std::array<std::uint32_t, kFlags> flags = {};
  std::array<int, kFlags> tiles = {};  ///< The launch that last wrote each flag's data.

  friend auto operator<=>(const Memory&, const Memory&) = default;
};

enum class Step : std::uint8_t { kStart, kDraw, kRead, kWrite, kPublish, kGone };

struct Worker {
  Step step = Step::kStart;
  int ticket = kNoTicket;
  std::uint32_t epoch = 0;
  std::size_t inputs_read = 0;

  friend auto operator<=>(const Worker&, const Worker&) = default;
};

struct State {
  Memory memory;
  std::array<Worker, kMaxWorkers> workers = {};
  unsigned drawn_tickets = 0;  ///< One bit each.
  bool timed_out = false;

  friend auto operator<=>(const State&, const State&) = default;
};

struct Launch {
  Schedule schedule;
  Scheduler scheduler;
  int workers;
  int resident;
  bool may_time_out = false;
};

/// Deliberate faults, which the exploration must find.
enum class Fault : std::uint8_t { kNone, kPublishBeforeWrite, kEpochRepeats };

/// Visits every state that one launch can reach, and throws at the first that is wrong.
class Explorer {
 public:
  Explorer(const Launch& launch, int number, Fault fault)
      : launch_(launch),
        number_(number),
        fault_(fault),
        rules_(make_ticket_rules(launch.scheduler, launch.workers, launch.schedule.ticket_count,
                                 launch.schedule.flag_count)) {
    require(rules_.workers <= kMaxWorkers && rules_.flag_count <= kFlags, "the case is too large");
  }

  /// Every memory that the launch can leave behind.
  std::set<Memory> explore(const std::set<Memory>& starts) {
    Sources sources;
    for (int i = 0; i < rules_.workers; ++i) sources.emplace_back(std::in_place, rules_, slot_, i);
    for (const Memory& start : starts) visit({start}, sources);
    return ends_;
  }

 private:
  /// A source's own state follows from its worker's ticket and epoch, so it is no part of State.
  using Sources = std::vector<std::optional<TicketSource>>;

  static void require(bool condition, const char* violation) {
    if (!condition) throw std::logic_error(violation);
  }

  [[nodiscard]] int count(const State& state, Step step) const {
    return static_cast<int>(
        std::count_if(state.workers.begin(), state.workers.begin() + rules_.workers,
                      [step](const Worker& each) { return each.step == step; }));
  }

  void visit(const State& state, const Sources& sources) {
    if (!seen_.insert(state).second) return;
    if (count(state, Step::kGone) == rules_.workers) return finish(state);
    bool can_move = false;
    for (int i = 0; i < rules_.workers; ++i) {
      State next = state;
      Sources next_sources = sources;
      if (!advance(next, next.workers[i], *next_sources[i])) continue;
      can_move = true;
      visit(next, next_sources);
    }
    require(can_move, "deadlock");
  }

  void finish(const State& state) {
    require(state.drawn_tickets + 1 == 1U << rules_.ticket_count, "a ticket was never drawn");
    Memory end = state.memory;
    if (fault_ == Fault::kEpochRepeats) end.counter -= std::uint64_t{1} << 32;
    ends_.insert(end);
  }

  /// Takes the worker's next step. False if it is blocked.
  bool advance(State& state, Worker& worker, TicketSource& source) {
    switch (worker.step) {
      case Step::kStart: {
        const int running = rules_.workers - count(state, Step::kStart) - count(state, Step::kGone);
        worker.step = Step::kDraw;
        return running < launch_.resident;
      }
      case Step::kDraw: draw(state, worker, source); return true;
      case Step::kRead: return read_next_input(state, worker);
      case Step::kWrite:
      case Step::kPublish: write_or_publish(state.memory, worker); return true;
      case Step::kGone: break;
    }
    return false;
  }

  /// One step: all that follows the last draw touches nothing that this launch still reads.
  void draw(State& state, Worker& worker, TicketSource& source) {
    Memory& memory = state.memory;
    header_ = {memory.counter, memory.abandoned};
    slot_.flags = memory.flags.data();
    const int ticket = source.next();
    memory.counter = header_.counter;
    memory.abandoned = header_.abandoned;

    worker = {ticket == kNoTicket ? Step::kGone : Step::kRead, ticket, source.epoch()};
    if (ticket == kNoTicket) return;
    require((state.drawn_tickets >> ticket & 1) == 0, "a ticket was drawn twice");
    state.drawn_tickets |= 1U << ticket;
  }

  bool read_next_input(State& state, Worker& worker) const {
    const Task work = task(launch_.schedule, worker.ticket, 0);
    std::vector<int> inputs;
    for (const FlagRange& range : {input_flags(launch_.schedule, work, work.k_begin, work.k_end),
                                   addend_flags(launch_.schedule, work)}) {
      for (int flag = range.begin; flag < range.end; ++flag) inputs.push_back(flag);
    }
    if (worker.inputs_read == inputs.size()) {
      worker.step = Step::kWrite;
      return true;
    }

    Memory& memory = state.memory;
    const int flag = inputs[worker.inputs_read++];
    if (observe(memory.flags[flag]) == worker.epoch) {
      require(memory.tiles[flag] == number_, "a stale tile was read");
    } else if (observe(memory.abandoned) == worker.epoch) {
      require(state.timed_out, "a healthy launch was abandoned");
    } else if (launch_.may_time_out) {
      give_up({0, &memory.abandoned, worker.epoch});
      state.timed_out = true;
    } else {
      return false;
    }
    return true;
  }

  void write_or_publish(Memory& memory, Worker& worker) const {
    const int flag = published_flag(launch_.schedule, task(launch_.schedule, worker.ticket, 0));
    const bool is_first = worker.step == Step::kWrite;
    worker.step = is_first ? Step::kPublish : Step::kDraw;
    if (flag < 0) return;
    if (is_first == (fault_ == Fault::kPublishBeforeWrite)) {
      publish(memory.flags[flag], worker.epoch);
    } else {
      memory.tiles[flag] = number_;
    }
  }

  const Launch& launch_;
  int number_;
  Fault fault_;
  TicketRules rules_;
  SignalHeader header_ = {};
  SignalSlot slot_ = {&header_, nullptr, kFlags};
  std::set<State> seen_;
  std::set<Memory> ends_;
};

/// The first violation in any interleaving of the launches, or "none".
std::string violation_in(const std::vector<Launch>& launches, std::uint32_t first_epoch = 0,
                         Fault fault = Fault::kNone) {
  Memory start{std::uint64_t{first_epoch} << 32, first_epoch};
  start.flags.fill(first_epoch);
  std::set<Memory> memories{start};
  int number = 0;
  try {
    for (const Launch& launch : launches)
      memories = Explorer(launch, ++number, fault).explore(memories);
  } catch (const std::logic_error& error) {
    return error.what();
  }
  return memories.empty() ? "no launch ended" : "none";
}

/// 64 -> 128 -> 16, with the second product split in two.
Schedule schedule_with(int first_tiles) {
  const ChainShape shape{1, 2, {LayerShape{64, 128}, LayerShape{128, 16}}};
  const Plan plan{
      1, 2, {StagePlan{.tile_width = 128 / first_tiles}, StagePlan{.tile_width = 16, .splits = 2}}};
  return make_schedule(shape, plan);
}

TEST(Interleavings, DynamicLaunchesOfChangingShapeNeedNoResidencyAndSurviveTheWrap) {
  for (const std::uint32_t epoch : {0U, 0x7FFFFFFEU, 0xFFFFFFFEU}) {
    for (int resident = 1; resident <= 3; ++resident) {
      const Launch wide{schedule_with(4), Scheduler::kDynamic, 3, resident};
      const Launch narrow{schedule_with(1), Scheduler::kDynamic, 2, resident};
      EXPECT_EQ(violation_in({wide, narrow, wide}, epoch), "none") << epoch << ", " << resident;
    }
  }
}

TEST(Interleavings, SchedulersMayAlternateOnOneSlot) {
  const Schedule schedule = schedule_with(2);
  for (int resident = 1; resident <= 4; ++resident) {
    const Launch single{schedule, Scheduler::kSingleTile, 4, resident};
    const Launch fixed{schedule, Scheduler::kStatic, resident, resident};
    const Launch dynamic{schedule, Scheduler::kDynamic, 2, resident};
    EXPECT_EQ(violation_in({single, fixed, dynamic, single}), "none") << resident;
  }
}

TEST(Interleavings, ATimeoutAtAnyMomentSparesTheNextLaunch) {
  const Launch healthy{schedule_with(2), Scheduler::kDynamic, 3, 3};
  Launch late = healthy;
  late.may_time_out = true;
  EXPECT_EQ(violation_in({late, healthy, late, healthy}, 0xFFFFFFFE), "none");
}

TEST(Interleavings, FaultsAreFound) {
  const Launch launch{schedule_with(2), Scheduler::kDynamic, 2, 2};
  EXPECT_EQ(violation_in({launch}, 0, Fault::kPublishBeforeWrite), "a stale tile was read");
  EXPECT_EQ(violation_in({launch, launch}, 0, Fault::kEpochRepeats), "a stale tile was read");
  EXPECT_EQ(violation_in({{schedule_with(2), Scheduler::kStatic, 2, 1}}), "deadlock");
}

TEST(Epochs, AnUnusedFlagIsRewrittenBeforeTheEpochCanComeRound) {
  SignalHeader header{};
  std::array<std::uint32_t, kFlags> flags{};
  const SignalSlot slot{&header, flags.data(), kFlags};
  const TicketRules no_flags = make_ticket_rules(Scheduler::kSingleTile, 1, 1, 0);
  for (std::uint32_t epoch = 1; epoch < 5 * kFlags; ++epoch) {
    TicketSource(no_flags, slot, 0).next();
    for (const std::uint32_t flag : flags) ASSERT_LE(epoch - flag, kFlags);
  }
}

}  // namespace
}  // namespace tilepipe
