// Remembers a planner's answers, so that a repeated call is quick.
#pragma once

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "plan/machine.hpp"
#include "plan/plan.hpp"

namespace tilepipe {

/// `Key` has all that the answer depends on but the machine, and a hash(). Any thread may use it.
template <typename Key>
class PlanMemo {
 public:
  TimedPlan find_or(const Key& key, const Machine& machine, const auto& search) {
    std::unique_lock lock(mutex_);
    const Entry entry{key, std::ranges::find(machines_, machine) - machines_.begin()};
    if (entry.second == std::ssize(machines_)) machines_.push_back(machine);
    if (const auto found = plans_.find(entry); found != plans_.end()) return found->second;

    lock.unlock();  // A search takes up to a millisecond.
    const TimedPlan plan = search();
    lock.lock();
    if (plans_.size() >= kMostPlans) plans_.clear();
    plans_.emplace(entry, plan);
    return plan;
  }

 private:
  /// Some tens of megabytes. A server that sees more shapes than this plans them again.
  static constexpr std::size_t kMostPlans = 1 << 16;

  using Entry = std::pair<Key, std::ptrdiff_t>;
  struct Hash {
    std::size_t operator()(const Entry& entry) const noexcept { return entry.first.hash(); }
  };

  std::mutex mutex_;
  std::vector<Machine> machines_;
  std::unordered_map<Entry, TimedPlan, Hash> plans_;
};

}  // namespace tilepipe
