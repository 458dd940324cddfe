#include "sim/engine.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "core/refuse.hpp"

namespace tilepipe::sim {
namespace {

/// Jobs that end within this of each other end together, whatever rounding has done to them.
constexpr double kSameMomentUs = 1e-6;

void require_finite(double time_us) {
  if (!std::isfinite(time_us)) refuse("simulate", "the machine's figures give no finite time");
}

}  // namespace

void Process::promise_type::return_void() const {
  engine->processes_.erase(entry);
}

void Latch::Waiter::await_suspend(std::coroutine_handle<> waiting) {
  handle = waiting;
  next = std::exchange(latch.waiters_, this);
}

void Latch::arrive(Engine& engine) {
  if (--count_ > 0) return;
  for (Waiter* each = std::exchange(waiters_, nullptr); each != nullptr; each = each->next) {
    engine.runnable_.push(each->handle);
  }
}

Engine::~Engine() {
  for (const std::coroutine_handle<> process : processes_) process.destroy();
}

void Engine::spawn(Process process) {
  process.handle.promise() = {this, processes_.insert(processes_.end(), process.handle)};
  runnable_.push(process.handle);
}

std::uint64_t Engine::push(Event event) {
  require_finite(event.time_us);
  event.number = ++event_count_;
  events_.push(event);
  return event.number;
}

void Engine::run() {
  while (true) {
    for (; !runnable_.empty(); runnable_.pop()) runnable_.front().resume();
    for (Supply* supply : changed_) supply->schedule_next_end();
    changed_.clear();
    if (events_.empty()) break;

    now_us_ = events_.top().time_us;
    while (!events_.empty() && events_.top().time_us == now_us_) {
      const Event event = events_.top();
      events_.pop();
      event.supply != nullptr ? event.supply->end_jobs(event.number)
                              : runnable_.push(event.process);
    }
  }
  if (!processes_.empty()) {
    throw std::logic_error(fmt::format("the simulated plan stalls after {:.1f} us", now_us_));
  }
}

void Supply::start(double alone_us, const Demand& demand, Latch& done) {
  require_finite(alone_us);
  if (alone_us <= 0) return;
  begin_change();
  const Demand load = 1 / alone_us * demand;
  load_ = load_ + load;
  done.add();
  jobs_.push({clock_us_ + alone_us, job_count_++, load, &done});
}

void Supply::begin_change() {
  if (std::exchange(has_changed_, true)) return;
  clock_us_ += (engine_.now_us_ - changed_at_us_) / pace_;
  changed_at_us_ = engine_.now_us_;
  engine_.changed_.push_back(this);
}

void Supply::schedule_next_end() {
  has_changed_ = false;
  if (jobs_.empty()) return;
  pace_ = slowdown_(jobs_.size(), load_);
  const double left_us = std::max(0.0, jobs_.top().end_us - clock_us_) * pace_;
  awaited_event_ = engine_.push({.time_us = engine_.now_us_ + left_us, .supply = this});
}

void Supply::end_jobs(std::uint64_t event_number) {
  if (event_number != awaited_event_) return;
  begin_change();
  clock_us_ = jobs_.top().end_us;
  for (; !jobs_.empty() && jobs_.top().end_us <= clock_us_ + kSameMomentUs; jobs_.pop()) {
    load_ = load_ + -1 * jobs_.top().load;
    jobs_.top().done->arrive(engine_);
  }
}

}  // namespace tilepipe::sim
