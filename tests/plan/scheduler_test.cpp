// Runs the real TicketSource and flags in a simulation in which anything that may happen next does,
// at random: a worker starts, draws a ticket ahead, or finishes its oldest task.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <list>
#include <numeric>
#include <optional>
#include <vector>

#include "plan/checker.hpp"
#include "plan/tickets.hpp"
#include "random_plans.hpp"

namespace tilepipe {
namespace {

/// The signal state that launches hand on to one another.
struct Signals {
  Signals(int flag_count, std::uint32_t epoch)
      : header{std::uint64_t{epoch} << 32, epoch},
        flags(std::bit_ceil(static_cast<unsigned>(flag_count)), epoch) {}

  SignalHeader header;
  std::vector<std::uint32_t> flags;
};

class Launch {
 public:
  Launch(const Schedule& schedule, Scheduler scheduler, int workers, Signals& signals)
      : schedule_(schedule),
        tasks_(list_tasks(schedule)),
        rules_(make_ticket_rules(scheduler, workers, schedule.ticket_count, schedule.flag_count)),
        slot_{&signals.header, signals.flags.data(),
              static_cast<std::uint32_t>(signals.flags.size())},
        unstarted_(rules_.workers),
        runs_(schedule.ticket_count) {
    std::iota(unstarted_.begin(), unstarted_.end(), 0);
  }

  /// False for a deadlock. A worker holds up to `most_held` tickets, the running one included.
  bool run(Draw& draw, std::size_t resident, std::size_t most_held) {
    while (!unstarted_.empty() || !running_.empty()) {
      const bool can_start = !unstarted_.empty() && running_.size() < resident;
      std::vector<Worker*> movable;
      for (Worker& worker : running_) {
        if (can_draw(worker, most_held) || can_finish(worker)) movable.push_back(&worker);
      }
      if (movable.empty() && !can_start) return false;
      const int choice = draw.between(can_start ? -1 : 0, static_cast<int>(movable.size()) - 1);
      if (choice < 0) {
        start_any(draw);
      } else if (Worker& worker = *movable[choice];
                 can_draw(worker, most_held) && (!can_finish(worker) || draw.one_in(2))) {
        draw_ticket(draw, worker);
      } else {
        finish(worker);
      }
      running_.remove_if([](const Worker& each) { return each.is_dry && each.held.empty(); });
    }
    return true;
  }

  [[nodiscard]] bool ran_each_ticket_once() const {
    return std::ranges::count(runs_, 1) == schedule_.ticket_count;
  }
  [[nodiscard]] bool all_drew_epoch(std::uint32_t epoch) const {
    return std::ranges::count(drawn_epochs_, epoch) == std::ssize(drawn_epochs_);
  }
  /// Plays Cluster Launch Control, whose requests fail at random one time in `odds`, or never for
  /// zero. With `spare_workers` the host has counted too many tickets, as it does for experts.
  void draw_by_permit(int spare_workers, int odds) {
    rules_.ticket_count += spare_workers;
    rules_ = rules_for_permits(rules_);
    rules_.ticket_count -= spare_workers;
    unstarted_.resize(rules_.workers);
    std::iota(unstarted_.begin(), unstarted_.end(), 0);
    failure_odds_ = odds;
  }
  [[nodiscard]] int started_workers() const { return started_workers_; }
  void reverse_tickets() { std::ranges::reverse(tasks_); }

 private:
  struct Worker {
    TicketSource source;
    std::deque<int> held = {};
    bool is_dry = false;
    bool was_refused = false;
  };

  [[nodiscard]] std::span<const Task> cluster(int ticket) const {
    const std::size_t size = schedule_.cluster_size;
    return std::span(tasks_).subspan(ticket * size, size);
  }

  static bool can_draw(const Worker& worker, std::size_t most_held) {
    return !worker.is_dry && worker.held.size() < most_held;
  }

  /// A cluster's blocks run in step, so one that waits holds up the others.
  [[nodiscard]] bool can_finish(const Worker& worker) const {
    const auto is_published = [&](FlagRange flags) {
      return std::count(slot_.flags + flags.begin, slot_.flags + flags.end,
                        worker.source.epoch()) == flags.end - flags.begin;
    };
    const auto is_ready = [&](const Task& work) {
      return is_published(input_flags(schedule_, work, work.k_begin, work.k_end)) &&
             is_published(addend_flags(schedule_, work));
    };
    return !worker.held.empty() && std::ranges::all_of(cluster(worker.held.front()), is_ready);
  }

  int take_any_unstarted(Draw& draw) {
    std::swap(unstarted_[draw.between(0, static_cast<int>(unstarted_.size()) - 1)],
              unstarted_.back());
    const int number = unstarted_.back();
    unstarted_.pop_back();
    return number;
  }

  void start_any(Draw& draw) {
    running_.push_back({TicketSource(rules_, slot_, take_any_unstarted(draw))});
    ++started_workers_;
  }

  bool try_cancel(Draw& draw, Worker& worker) {
    EXPECT_FALSE(worker.was_refused) << "a request after a failure is undefined";
    worker.was_refused = unstarted_.empty() || (*failure_odds_ > 0 && draw.one_in(*failure_odds_));
    if (!worker.was_refused) take_any_unstarted(draw);
    return !worker.was_refused;
  }

  void draw_ticket(Draw& draw, Worker& worker) {
    const int ticket = failure_odds_
                           ? worker.source.next_by_permit([&] { return try_cancel(draw, worker); })
                           : worker.source.next();
    drawn_epochs_.push_back(worker.source.epoch());
    worker.is_dry = ticket == kNoTicket;
    if (!worker.is_dry) worker.held.push_back(ticket);
  }

  void finish(Worker& worker) {
    const int ticket = worker.held.front();
    worker.held.pop_front();
    ++runs_.at(ticket);
    for (const Task& work : cluster(ticket)) {
      const int flag = published_flag(schedule_, work);
      if (flag >= 0) publish(slot_.flags[flag], worker.source.epoch());
    }
  }

  const Schedule& schedule_;
  std::vector<Task> tasks_;
  TicketRules rules_;
  SignalSlot slot_;
  std::vector<int> unstarted_;
  std::list<Worker> running_;
  std::vector<int> runs_;
  std::vector<std::uint32_t> drawn_epochs_;
  std::optional<int> failure_odds_;
  int started_workers_ = 0;
};

constexpr int kMostTickets = 200;

Schedule random_small_schedule(Draw& draw) {
  for (;;) {
    const ChainShape shape = random_shape(draw, 400, 400);
    const Schedule schedule = make_schedule(shape, random_plan(draw, shape));
    if (schedule.ticket_count <= kMostTickets) return schedule;
  }
}

/// One slot serves launch after launch, of any schedule and scheduler, as its epoch wraps.
TEST(Schedulers, FinishWithAnyNumberOfResidentWorkersAndLeaveTheSlotReady) {
  std::uint32_t epoch = UINT32_MAX - 1000;
  Signals signals(4 * kMostTickets, epoch);
  for (int seed = 0; seed < 1500; ++seed) {
    Draw draw(seed);
    const Schedule schedule = random_small_schedule(draw);
    for (const int resident : {1, 2, 3, draw.between(4, 20), schedule.ticket_count + 1}) {
      for (const auto kind : {Scheduler::kDynamic, Scheduler::kStatic, Scheduler::kSingleTile}) {
        SCOPED_TRACE(testing::Message()
                     << "seed " << seed << ", " << name(kind) << ", " << resident);
        // Only a static launch is promised that all its workers are resident.
        const int workers = kind == Scheduler::kStatic ? resident : draw.between(1, 4 * resident);
        Launch launch(schedule, kind, workers, signals);
        ASSERT_TRUE(launch.run(draw, resident, draw.between(1, 4)));
        ASSERT_TRUE(launch.ran_each_ticket_once());
        ASSERT_TRUE(launch.all_drew_epoch(++epoch));
        ASSERT_EQ(signals.header.counter, std::uint64_t{epoch} << 32);
        ASSERT_NE(signals.header.abandoned, epoch + 1);
        ASSERT_EQ(std::ranges::count(signals.flags, epoch + 1), 0);
      }
    }
  }
}

TEST(Schedulers, PermitsRunEachTicketOnceWhicheverRequestsFail) {
  std::uint32_t epoch = UINT32_MAX - 1000;
  Signals signals(4 * kMostTickets, epoch);
  for (int seed = 0; seed < 200; ++seed) {
    Draw draw(seed);
    const Schedule schedule = random_small_schedule(draw);
    for (const int resident : {1, 2, 3, draw.between(4, 20), schedule.ticket_count + 1}) {
      for (const int odds : {0, 1, 2, 10}) {
        SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << resident << ", " << odds);
        Launch launch(schedule, Scheduler::kDynamic, resident, signals);
        launch.draw_by_permit(draw.one_in(2) ? 0 : draw.between(1, 50), odds);
        ASSERT_TRUE(launch.run(draw, resident, draw.between(1, 2)));
        ASSERT_TRUE(launch.ran_each_ticket_once());
        ASSERT_TRUE(odds > 0 || launch.started_workers() <= resident);
        ASSERT_TRUE(launch.all_drew_epoch(++epoch));
        ASSERT_EQ(signals.header.counter, std::uint64_t{epoch} << 32);
        ASSERT_EQ(std::ranges::count(signals.flags, epoch + 1), 0);
      }
    }
  }
}

class Deadlock : public testing::Test {
 protected:
  Draw draw{0};
  Schedule schedule =
      make_schedule(mlp_shape(8, 512, 512, Activation::kRelu, false), Plan{.stage_count = 2});
  Signals signals{schedule.flag_count, 0};
};

TEST_F(Deadlock, ShowsWhenStaticWorkersAreNotAllResident) {
  EXPECT_FALSE(Launch(schedule, Scheduler::kStatic, 2, signals).run(draw, 1, 1));
}

TEST_F(Deadlock, ShowsWhenTicketsAreNotInDependencyOrder) {
  Launch launch(schedule, Scheduler::kDynamic, 2, signals);
  launch.reverse_tickets();
  EXPECT_FALSE(launch.run(draw, 2, 1));
}

}  // namespace
}  // namespace tilepipe
