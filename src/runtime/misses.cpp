#include "runtime/misses.hpp"

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "backend/cuda/allocation.hpp"
#include "backend/cuda/streams.hpp"
#include "backend/gpus.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {
namespace {

enum class Response : std::uint8_t { kNone, kThrow, kTrap };

/// Calls that are alike in all this share a record.
struct Caller {
  std::thread::id thread;
  std::uint64_t block = 0;
  bool is_lasting = false;
  int gpu = -1;
  Response response = Response::kNone;

  friend auto operator<=>(const Caller&, const Caller&) = default;
};

/// A miss, and who has yet to hear of it.
struct Miss {
  std::string text;
  bool is_new = true;  ///< To everybody.
  bool is_for_thread = true;
  bool is_for_block = true;
};

class MissLog {
 public:
  static MissLog& instance() {
    static auto* const log = new MissLog;  // Other threads may outlive main().
    return *log;
  }

  MissedDeadline* record_of(const Caller& caller) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = records_.find(caller); found != records_.end()) return found->second;
    Pool& pool = pools_[caller.gpu < 0 ? 0 : 1];
    if (pool.spare == 0) {
      pool.page = caller.gpu < 0 ? new Page{} : new (gpu::allocate_mapped(sizeof(Page))) Page{};
      pool.spare = pool.page->records.size();
      if (pool.alarm == nullptr) pool.alarm = &pool.page->alarm;
    }
    MissedDeadline& record = pool.page->records[--pool.spare];
    record.alarm = pool.alarm;
    record.traps = caller.response == Response::kTrap;
    if (caller.gpu >= 0) gpus_.insert(caller.gpu);
    return records_[caller] = &record;
  }

  std::set<int> gpus() {
    const std::scoped_lock lock(mutex_);
    return gpus_;
  }

  /// Joins the texts that `hear(caller, miss)` accepts. It notes who has now heard of each.
  template <typename Hear>
  std::string report(Hear hear) {
    // In this order, since collect() notes the misses before it clears an alarm.
    if (!pools_[0].is_alarmed() && !pools_[1].is_alarmed() && !has_misses_) return {};
    const std::scoped_lock lock(mutex_);
    collect();
    std::string text;
    for (auto& [caller, miss] : misses_) {
      if (hear(caller, miss)) text += (text.empty() ? "tilepipe: " : ". Also ") + miss.text;
    }
    std::erase_if(misses_, [](const auto& each) {
      return !each.second.is_for_thread && !(each.second.is_for_block && each.first.is_lasting);
    });
    has_misses_ = !misses_.empty();
    return text;
  }

 private:
  /// Pinning memory is slow and may wait for the GPU, so it is done seldom.
  struct Page {
    std::uint32_t alarm;
    std::array<MissedDeadline, 1023> records;
  };

  struct Pool {
    std::atomic<std::uint32_t*> alarm = nullptr;
    Page* page = nullptr;
    std::size_t spare = 0;

    [[nodiscard]] bool is_alarmed() const { return alarm != nullptr && observe(*alarm) != 0; }
  };

  void collect() {
    if (!pools_[0].is_alarmed() && !pools_[1].is_alarmed()) return;
    has_misses_ = true;
    for (const Pool& pool : pools_) {
      if (pool.alarm != nullptr) std::atomic_ref(*pool.alarm).exchange(0);
    }
    for (const auto& [caller, record] : records_) {
      const std::optional<std::string> text = take_report(*record);
      if (!text) continue;
      // Until its thread has heard of the first miss, that is the one to tell.
      if (const auto known = misses_.find(caller);
          known == misses_.end() || !known->second.is_for_thread) {
        misses_[caller] = {(caller.gpu < 0 ? "on the CPU, " : "on the GPU, ") + *text};
      }
    }
  }

  std::mutex mutex_;
  std::array<Pool, 2> pools_;  ///< The CPU's, and that of all GPUs.
  std::map<Caller, MissedDeadline*> records_;
  std::set<int> gpus_;
  std::map<Caller, Miss> misses_;
  std::atomic<bool> has_misses_ = false;
};

bool is_mine(const Caller& caller, const Miss& miss) {
  return miss.is_for_thread && caller.thread == std::this_thread::get_id();
}

}  // namespace

MissScope make_miss_scope(bool is_lasting) {
  static std::atomic<std::uint64_t> blocks = 0;
  return {++blocks, is_lasting};
}

MissedDeadline* miss_record(const Execution& execution, const MissScope& scope, bool is_captured) {
  const Response response = execution.options.on_timeout == OnTimeout::kNan ? Response::kNone
                            : is_captured                                   ? Response::kTrap
                                                                            : Response::kThrow;
  const Caller caller{std::this_thread::get_id(), scope.block, scope.is_lasting,
                      execution.device.gpu, response};
  thread_local std::pair<Caller, MissedDeadline*> last;
  if (last.first != caller) last = {caller, MissLog::instance().record_of(caller)};
  return last.second;
}

void throw_if_missed(const MissScope& scope) {
  const std::string text = MissLog::instance().report([&](const Caller& caller, Miss& miss) {
    const bool is_blocks = miss.is_for_block && scope.block != 0 && caller.block == scope.block;
    if (caller.response == Response::kNone || !(is_blocks || is_mine(caller, miss))) return false;
    miss.is_new = false;
    if (is_mine(caller, miss)) miss.is_for_thread = false;
    if (is_blocks) miss.is_for_block = caller.is_lasting;
    return true;
  });
  if (!text.empty()) throw TimeoutError(text);
}

std::optional<std::string> take_miss(const MissScope& scope) {
  const std::string text = MissLog::instance().report([&](const Caller& caller, Miss& miss) {
    if (caller.block != scope.block) return false;
    miss.is_for_thread = miss.is_for_block = false;
    return true;
  });
  return text.empty() ? std::nullopt : std::optional(text);
}

void check() {
  const auto throw_unheard = [] {
    const std::string text = MissLog::instance().report([](const Caller& caller, Miss& miss) {
      if (!std::exchange(miss.is_new, false) && !is_mine(caller, miss)) return false;
      if (is_mine(caller, miss)) miss.is_for_thread = false;
      return true;
    });
    if (!text.empty()) throw TimeoutError(text);
  };
  try {
    for (const int ordinal : MissLog::instance().gpus()) gpu::synchronize(ordinal);
  } catch (const DeviceError&) {
    throw_unheard();  // A miss in a graph's replay is a CUDA error.
    throw;
  }
  throw_unheard();
}

}  // namespace tilepipe
