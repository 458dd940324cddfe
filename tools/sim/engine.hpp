// Simulated time: processes that sleep and wait for one another, and supplies that they share.
#pragma once

#include <coroutine>
#include <cstdint>
#include <functional>
#include <list>
#include <queue>
#include <tuple>
#include <vector>

#include "plan/task_cost.hpp"

namespace tilepipe::sim {

class Engine;
class Supply;

/// A coroutine that does nothing until it is given to Engine::spawn().
struct [[nodiscard]] Process {
  struct promise_type {  // NOLINT(readability-identifier-naming): the language's name.
    Engine* engine = nullptr;
    std::list<std::coroutine_handle<>>::iterator entry = {};

    Process get_return_object() {
      return {std::coroutine_handle<promise_type>::from_promise(*this)};
    }
    static std::suspend_always initial_suspend() { return {}; }
    static std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() const;
    [[noreturn]] static void unhandled_exception() { throw; }
  };
  std::coroutine_handle<promise_type> handle;
};

/// Counts what is outstanding. `co_await latch.wait()` goes on once nothing is.
class Latch {
 public:
  struct Waiter {
    Latch& latch;
    Waiter* next = nullptr;
    std::coroutine_handle<> handle = {};

    [[nodiscard]] bool await_ready() const { return latch.is_open(); }
    void await_suspend(std::coroutine_handle<> waiting);
    static void await_resume() {}
  };

  explicit Latch(int count = 0) : count_(count) {}

  void add() { ++count_; }
  void arrive(Engine& engine);
  [[nodiscard]] bool is_open() const { return count_ <= 0; }
  [[nodiscard]] Waiter wait() { return {*this}; }

 private:
  int count_;
  Waiter* waiters_ = nullptr;
};

class Engine {
 public:
  struct Sleeper {
    Engine& engine;
    double duration_us;

    [[nodiscard]] bool await_ready() const { return duration_us <= 0; }
    void await_suspend(std::coroutine_handle<> sleeping) const {
      engine.push({.time_us = engine.now_us_ + duration_us, .process = sleeping});
    }
    static void await_resume() {}
  };

  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] double now_us() const { return now_us_; }
  [[nodiscard]] Sleeper sleep(double duration_us) { return {*this, duration_us}; }
  void spawn(Process process);
  /// Runs until every process has ended. Throws std::logic_error if some never can.
  void run();

 private:
  friend Latch;
  friend Process::promise_type;
  friend Supply;

  /// Wakes a process, or tells a supply that its next job is due.
  struct Event {
    double time_us = 0;
    std::uint64_t number = 0;  ///< Breaks ties, so that every run is the same.
    std::coroutine_handle<> process = {};
    Supply* supply = nullptr;

    bool operator>(const Event& other) const {
      return std::tie(time_us, number) > std::tie(other.time_us, other.number);
    }
  };

  /// Returns the event's number.
  std::uint64_t push(Event event);

  double now_us_ = 0;
  std::uint64_t event_count_ = 0;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::queue<std::coroutine_handle<>> runnable_;
  std::vector<Supply*> changed_;
  std::list<std::coroutine_handle<>> processes_;
};

/// Something that jobs share, such as a GPU's memory and power, or one direction of a link. It
/// slows all its jobs alike, so one clock that runs slow tells when each of them ends.
class Supply {
 public:
  /// How many times longer jobs take, given their number and their demand for each microsecond.
  using Slowdown = double (*)(std::size_t jobs, const Demand& load);

  Supply(Engine& engine, Slowdown slowdown) : engine_(engine), slowdown_(slowdown) {}

  /// Starts a job that takes `alone_us` when nothing is short. `done` counts it until it ends.
  void start(double alone_us, const Demand& demand, Latch& done);

 private:
  friend Engine;

  struct Job {
    double end_us;  ///< On the supply's own clock.
    std::uint64_t number;
    Demand load;
    Latch* done;

    bool operator>(const Job& other) const {
      return std::tie(end_us, number) > std::tie(other.end_us, other.number);
    }
  };

  void begin_change();
  /// Called once for all the changes of one moment.
  void schedule_next_end();
  void end_jobs(std::uint64_t event_number);

  Engine& engine_;
  Slowdown slowdown_;
  std::priority_queue<Job, std::vector<Job>, std::greater<>> jobs_;
  std::uint64_t job_count_ = 0;
  Demand load_;
  double pace_ = 1;
  double clock_us_ = 0;
  double changed_at_us_ = 0;
  bool has_changed_ = false;
  std::uint64_t awaited_event_ = 0;  ///< Events from before a change are ignored.
};

}  // namespace tilepipe::sim
