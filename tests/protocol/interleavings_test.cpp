// Explores every interleaving of small launches, one after the other on one signal slot. Tickets,
// epochs, tasks and flags come from the library's own code; a tile is just its launch's number.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include "plan/adaptive_tickets.hpp"
#include "plan/decode_experts.hpp"
#include "plan/decode_schedule.hpp"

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
  std::size_t outputs_done = 0;
  decltype(std::declval<AdaptiveTickets>().state()) source = {};

  friend auto operator<=>(const Worker&, const Worker&) = default;
};

struct State {
  Memory memory;
  std::array<Worker, kMaxWorkers> workers = {};
  unsigned drawn_tickets = 0;  ///< One bit each.
  bool timed_out = false;

  friend auto operator<=>(const State&, const State&) = default;
};

/// The flags that one ticket's tasks await, and then those that they publish.
struct Signals {
  std::vector<int> inputs;
  std::vector<int> outputs;

  void await(FlagRange range) {
    for (int flag = range.begin; flag < range.end; ++flag) inputs.push_back(flag);
  }
  void publish(int flag) {
    if (flag >= 0) outputs.push_back(flag);
  }
};

struct Protocol {
  std::vector<Signals> tickets;
  int flag_count;
};

struct Launch {
  Protocol protocol;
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
        rules_(adaptive_rules(launch.scheduler, launch.workers,
                              static_cast<int>(launch.protocol.tickets.size()),
                              launch.protocol.flag_count)) {
    require(rules_.workers <= kMaxWorkers && rules_.flag_count <= kFlags, "the case is too large");
  }

  /// Every memory that the launch can leave behind.
  std::set<Memory> explore(const std::set<Memory>& starts) {
    Sources sources;
    for (int i = 0; i < rules_.workers; ++i)
      sources.emplace_back(std::in_place, TicketSource(rules_, slot_, i), /*looks=*/1);
    for (const Memory& start : starts) visit({start}, sources);
    return ends_;
  }

 private:
  /// Each worker holds a copy of its source's state.
  using Sources = std::vector<std::optional<AdaptiveTickets>>;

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
  bool advance(State& state, Worker& worker, AdaptiveTickets& source) {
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
  void draw(State& state, Worker& worker, AdaptiveTickets& source) {
    Memory& memory = state.memory;
    header_ = {memory.counter, memory.abandoned};
    slot_.flags = memory.flags.data();
    const int ticket = source.try_next();
    memory.counter = header_.counter;
    memory.abandoned = header_.abandoned;

    const Step step = ticket == kNoTicket ? Step::kGone : ticket < 0 ? Step::kDraw : Step::kRead;
    worker = {.step = step, .ticket = ticket, .epoch = source.epoch()};
    if (step != Step::kGone) worker.source = source.state();
    if (step != Step::kRead) return;
    require((state.drawn_tickets >> ticket & 1) == 0, "a ticket was drawn twice");
    state.drawn_tickets |= 1U << ticket;
  }

  bool read_next_input(State& state, Worker& worker) const {
    const std::vector<int>& inputs = launch_.protocol.tickets[worker.ticket].inputs;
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
    const std::vector<int>& outputs = launch_.protocol.tickets[worker.ticket].outputs;
    if (outputs.empty()) {
      worker.step = Step::kDraw;
      return;
    }
    const int flag = outputs[worker.outputs_done];
    const bool is_first = worker.step == Step::kWrite;
    if (!is_first) ++worker.outputs_done;
    worker.step = is_first                               ? Step::kPublish
                  : worker.outputs_done < outputs.size() ? Step::kWrite
                                                         : Step::kDraw;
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
Protocol schedule_with(int first_tiles) {
  const ChainShape shape{1, 2, {LayerShape{64, 128}, LayerShape{128, 16}}};
  const Plan plan{
      1, 2, {StagePlan{.tile_width = 128 / first_tiles}, StagePlan{.tile_width = 16, .splits = 2}}};
  const Schedule schedule = make_schedule(shape, plan);
  Protocol protocol{std::vector<Signals>(schedule.ticket_count), schedule.flag_count};
  for (int ticket = 0; ticket < schedule.ticket_count; ++ticket) {
    const Task work = task(schedule, ticket, 0);
    protocol.tickets[ticket].await(input_flags(schedule, work, work.k_begin, work.k_end));
    protocol.tickets[ticket].await(addend_flags(schedule, work));
    protocol.tickets[ticket].publish(published_flag(schedule, work));
  }
  return protocol;
}

/// The decode kernel in clusters of two: two tiles, a pass over rows, and two GEMMs that read it.
Protocol decode_with(int tokens) {
  static const char weight = 0;
  const auto gemm = [&](int outputs, int source) {
    return DecodeStage{.layer = {.weight = {&weight, outputs, 16}},
                       .stream = {.input = {nullptr, tokens, 16}},
                       .source = source};
  };
  const std::array stages{gemm(16, -1),
                          DecodeStage{.stream = {.input = {nullptr, tokens, 16}}, .source = 0},
                          gemm(8, 1), gemm(8, 1)};
  const DecodeSchedule schedule = make_schedule(stages, 0, {2, 1, {StagePlan{.tile_width = 8}}});
  Protocol protocol{std::vector<Signals>(schedule.ticket_count), schedule.flag_count};
  for (int ticket = 0; ticket < schedule.ticket_count; ++ticket) {
    protocol.tickets[ticket].await(
        flags_of(schedule, 0, schedule.stages[task(schedule, ticket, 0).stage].source));
    for (int rank = 0; rank < schedule.cluster_size; ++rank)
      protocol.tickets[ticket].publish(published_flag(schedule, task(schedule, ticket, rank)));
  }
  return protocol;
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
  const Protocol schedule = schedule_with(2);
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

TEST(Interleavings, AdaptiveLaunchesNeedNoResidencyWheneverTheirWorkersArrive) {
  for (int resident = 1; resident <= 3; ++resident) {
    const Launch wide{decode_with(3), Scheduler::kAuto, 3, resident};
    const Launch narrow{decode_with(1), Scheduler::kAuto, 2, resident};
    const Launch other{schedule_with(1), Scheduler::kDynamic, 2, resident};
    EXPECT_EQ(violation_in({wide, other, narrow, wide}, 0xFFFFFFFE), "none") << resident;
  }
}

TEST(Interleavings, ATimeoutInTheDecodeKernelSparesTheNextLaunch) {
  const Launch healthy{decode_with(1), Scheduler::kAuto, 2, 2};
  Launch late = healthy;
  late.may_time_out = true;
  EXPECT_EQ(violation_in({late, healthy, late, healthy}, 0xFFFFFFFE), "none");
}

TEST(Interleavings, FaultsInTheDecodeKernelAreFound) {
  const Launch launch{decode_with(3), Scheduler::kAuto, 2, 2};
  EXPECT_EQ(violation_in({launch}, 0, Fault::kPublishBeforeWrite), "a stale tile was read");
  EXPECT_EQ(violation_in({{decode_with(3), Scheduler::kStatic, 2, 1}}), "deadlock");
}

TEST(AdaptiveTickets, AreRoundRobinOnceAllWorkersHaveArrived) {
  SignalHeader header{};
  std::array<std::uint32_t, kFlags> flags{};
  const SignalSlot slot{&header, flags.data(), kFlags};
  const TicketRules rules = adaptive_rules(Scheduler::kAuto, 2, 5, 0);
  AdaptiveTickets first(TicketSource(rules, slot, 0));
  AdaptiveTickets second(TicketSource(rules, slot, 1));
  EXPECT_THAT((std::vector{first.next(), second.next(), first.next(), first.next(), first.next(),
                           second.next(), second.next()}),
              testing::ElementsAre(0, 1, 2, 4, kNoTicket, 3, kNoTicket));
  EXPECT_EQ(header.counter, std::uint64_t{1} << 32);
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
