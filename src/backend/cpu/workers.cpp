#include "backend/cpu/workers.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace tilepipe::cpu {
namespace {

/// A calling thread's signal state. As on a GPU, it carries over from one launch to the next.
class ThreadSignals {
 public:
  SignalSlot slot_for(int flag_count, std::optional<std::uint32_t> epoch) {
    const std::size_t capacity = std::bit_ceil(static_cast<std::size_t>(flag_count));
    if (epoch || capacity > flags_.size()) {
      reset(std::max(capacity, flags_.size()), epoch.value_or(header_.counter >> 32));
    }
    return {&header_, flags_.data(), static_cast<std::uint32_t>(flags_.size())};
  }

  void reset(std::size_t capacity, std::uint32_t epoch) {
    header_ = {std::uint64_t{epoch} << 32, epoch};
    flags_.assign(capacity, epoch);
  }

 private:
  SignalHeader header_ = {};
  std::vector<std::uint32_t> flags_;
};

}  // namespace

int resident_threads(const Launch& launch) {
  static const int cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  return launch.workers.value_or(std::min(cores, launch.execution.options.max_sms.value_or(cores)));
}

void run_workers(const Launch& launch, const TicketRules& rules, int flag_count,
                 const WorkerFunction& run) {
  thread_local ThreadSignals signals;
  const SignalSlot slot = signals.slot_for(flag_count, launch.epoch);
  std::atomic<int> started = 0;
  const auto run_thread = [&](int thread) {
    for (int index = started++; index < rules.workers; index = started++)
      run(thread, slot, TicketSource(rules, slot, index));
  };
  try {
    std::vector<std::future<void>> others;
    for (int thread = 1; thread < std::min(resident_threads(launch), rules.workers); ++thread) {
      others.push_back(std::async(std::launch::async, run_thread, thread));
    }
    run_thread(0);
    for (auto& other : others) other.get();
  } catch (...) {  // Out of memory or threads: the draws no longer add up.
    signals.reset(0, 0);
    throw;
  }
}

std::unique_lock<std::mutex> lock_miss_records() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

bool await_flags(const Deadline& deadline, std::uint32_t* flags, FlagRange range,
                 std::uint32_t epoch, const MissReport& report, TaskRecord& record) {
  const std::uint64_t start_ns = now_ns();
  for (int flag = range.begin; flag < range.end; ++flag) {
    const WaitResult result = await(
        deadline, [&] { return observe(flags[flag]) == epoch; }, std::identity());
    if (result == WaitResult::kTimedOut) {
      const auto lock = lock_miss_records();
      report(flag, observe(flags[flag]));
    }
    if (result != WaitResult::kReady) return false;
  }
  record.input_wait_ns += now_ns() - start_ns;
  return true;
}

}  // namespace tilepipe::cpu
