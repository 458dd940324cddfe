#include "cpu/backend.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <future>
#include <iterator>
#include <mutex>
#include <thread>
#include <vector>

#include "cpu/combine.hpp"
#include "cpu/row_norm.hpp"
#include "cpu/tile.hpp"
#include "plan/missed_deadline.hpp"
#include "plan/tickets.hpp"

namespace tilepipe::cpu {
namespace {

std::mutex miss_mutex;
MissedDeadline missed_deadline;  // Guarded by miss_mutex.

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

/// Plays one cluster: it draws a ticket and runs the task of each rank in turn.
class Worker {
 public:
  Worker(const LaunchRequest& request, const SignalSlot& slot, int thread)
      : request_(request),
        bound_(request.bound),
        schedule_(request.schedule),
        slot_(slot),
        probe_(request.probe.value_or(Probe{})),
        timeout_ns_(timeout_ns(request.execution.options.timeout_s)),
        thread_(thread),
        tile_(request) {}

  void run(TicketSource tickets) {
    const std::uint64_t start_ns = now_ns();
    for (int ticket = tickets.next(); ticket != kNoTicket; ticket = tickets.next()) {
      epoch_ = tickets.epoch();
      for (int rank = 0; rank < schedule_.cluster_size; ++rank) {
        const Task work = task_of(ticket, rank);
        if (!work.has_tile) continue;
        record_ = {};
        record_.worker = thread_;
        record_.worker_start_ns = start_ns;
        if (work.stage == kNormStage) {
          run_norm_task(work, ticket);
        } else if (work.stage < schedule_.stage_count) {
          run_task(work, ticket);
        } else {
          run_combining_task(work);
        }
        if (probe_.records != nullptr) {
          probe_.records[ticket * schedule_.cluster_size + rank] = record_;
        }
      }
    }
  }

  /// The tasks whose inputs never came.
  [[nodiscard]] const std::vector<Task>& abandoned_tasks() const { return abandoned_tasks_; }

 private:
  [[nodiscard]] Task task_of(int ticket, int rank) const {
    if (request_.groups != nullptr) return task(schedule_, request_.groups->schedule, ticket, rank);
    if (request_.experts == nullptr) return task(schedule_, request_.norm, ticket, rank);
    const ExpertSchedule& experts = request_.experts->schedule;
    return task(schedule_, experts, *experts.routing.row_tiles, ticket, rank);
  }

  void run_norm_task(const Task& work, int ticket) const {
    const NormSchedule& norm = request_.norm;
    normalize(bound_.chain.dtype, norm.operands, work.row_tile << norm.row_shift,
              1 << norm.row_shift);
    if (ticket != probe_.dropped_ticket)
      publish(slot_.flags[norm_flag(schedule_, work.row_tile)], epoch_);
  }

  void run_combining_task(const Task& work) {
    record_.drawn_ns = record_.taken_ns = now_ns();
    const ExpertSchedule& experts = request_.experts->schedule;
    const int outputs = static_cast<int>(bound_.chain.out.columns);
    for (int number = work.first_row; number < work.first_row + work.rows; ++number) {
      const CombineItem item = combine_item(schedule_, experts, outputs, number);
      bool is_ready = true;
      for (int choice = 0; choice < experts.top_k && is_ready; ++choice) {
        Task awaiting = work;
        awaiting.row_tile = experts.routing.places[item.token * experts.top_k + choice].row_tile;
        is_ready = await_own(awaiting, combined_flags(schedule_, item, awaiting.row_tile));
      }
      combine(request_, item, is_ready);
    }
    record_.stored_ns = record_.published_ns = now_ns();
  }

  void run_task(const Task& work, int ticket) {
    record_.drawn_ns = record_.taken_ns = now_ns();
    tile_.begin(work);
    if (!accumulate(work)) {
      if (bound_.links == nullptr && request_.experts == nullptr) {
        // The output may be x, which the awaited task may still be reading. So nothing is stored,
        // and nothing is published: the tasks that wait for this one give up too.
        abandoned_tasks_.push_back(work);
        return;
      }
      tile_.fill_with_nan();  // Other launches may read it.
    }
    record_.reduced_ns = now_ns();
    if (probe_.delays(work.stage, ticket)) {
      std::this_thread::sleep_for(std::chrono::nanoseconds(probe_.delay_ns));
    }
    if (work.is_finisher) {
      tile_.store_output();
    } else {
      tile_.store_partial();
    }
    record_.stored_ns = now_ns();
    if (ticket != probe_.dropped_ticket) publish_task(work);
    record_.published_ns = now_ns();
  }

  void publish_task(const Task& work) const {
    if (const int flag = published_flag(schedule_, work); flag >= 0)
      publish(slot_.flags[flag], epoch_);
    if (!work.is_finisher) return;
    for (const Outlet& outlet : bound_.outlets(work.stage)) {
      if (outlet.flags.first == nullptr) continue;
      const FlagRange blocks =
          outlet_blocks(schedule_, work, outlet.first_column / kLinkColumns,
                        static_cast<int>(ceil_div(outlet.values.columns, kLinkColumns)));
      for (int block = blocks.begin; block < blocks.end; ++block) {
        publish(outlet.flags.row(work.row_tile)[block], bound_.links->header->epoch);
      }
    }
  }

  /// False if an input never came.
  bool accumulate(const Task& work) {
    if (bound_.links != nullptr && observe(*deadline().abandoned) == deadline().epoch) return false;
    if (!await_own(work, norm_flags(schedule_, request_.norm, work))) return false;
    const Inlet* inlet = bound_.inlet(work.stage);
    for (int k_begin = work.k_begin; k_begin < work.k_end; k_begin += Tile::kSliceBlocks) {
      const int k_end = std::min(k_begin + Tile::kSliceBlocks, work.k_end);
      if (inlet != nullptr ? !await_link(work, inlet->flags, inlet_blocks(*inlet, k_begin, k_end))
                           : !await_own(work, input_flags(schedule_, work, k_begin, k_end))) {
        return false;
      }
      if (k_begin == work.k_begin) record_.first_data_ns = now_ns();
      tile_.multiply(k_begin, k_end);
    }
    record_.multiplied_ns = now_ns();
    const FlagRange pieces = addend_flags(schedule_, work);
    if (!await_own(work, pieces)) return false;
    for (int split = 0; split < pieces.end - pieces.begin; ++split) tile_.add_partial(split);
    if (!work.is_finisher || work.stage + 1 < schedule_.stage_count) return true;
    for (int index = 0; index < bound_.addend_count(); ++index) {
      if (!await_link(work, bound_.addend(index).flags, link_blocks(schedule_, work))) return false;
    }
    return true;
  }

  /// The inlet's flags under K blocks [k_begin, k_end).
  [[nodiscard]] FlagRange inlet_blocks(const Inlet& inlet, int k_begin, int k_end) const {
    const int per_block = schedule_.block_k / kLinkColumns;
    const auto count = static_cast<int>(ceil_div(inlet.values.columns, kLinkColumns));
    return {k_begin * per_block, std::min(k_end * per_block, count)};
  }

  /// All launches of a parallel call give up together.
  [[nodiscard]] Deadline deadline() const {
    if (bound_.links == nullptr) return {timeout_ns_, &slot_.header->abandoned, epoch_};
    return {timeout_ns_, &bound_.links->header->abandoned, bound_.links->header->epoch};
  }

  bool await_own(const Task& work, FlagRange range) {
    return await_all(slot_.flags, range, epoch_, [&](int flag, std::uint32_t seen) {
      record_miss(missed_deadline, schedule_, work, flag, epoch_, seen);
    });
  }

  bool await_link(const Task& work, const LinkFlags& flags, FlagRange blocks) {
    if (flags.first == nullptr) return true;
    const std::uint32_t epoch = bound_.links->header->epoch;
    return await_all(flags.row(work.row_tile), blocks, epoch, [&](int block, std::uint32_t seen) {
      record_link_miss(missed_deadline, bound_.links->device, work, block, epoch, seen);
    });
  }

  template <typename Report>
  bool await_all(std::uint32_t* flags, FlagRange range, std::uint32_t epoch, Report report) {
    if (probe_.skip_waits) return true;
    const std::uint64_t start_ns = now_ns();
    for (int flag = range.begin; flag < range.end; ++flag) {
      const WaitResult result = await(
          deadline(), [&] { return observe(flags[flag]) == epoch; }, std::identity());
      if (result == WaitResult::kTimedOut) {
        const std::scoped_lock lock(miss_mutex);
        report(flag, observe(flags[flag]));
      }
      if (result != WaitResult::kReady) return false;
    }
    record_.input_wait_ns += now_ns() - start_ns;
    return true;
  }

  const LaunchRequest& request_;
  const BoundChain& bound_;
  const Schedule& schedule_;
  const SignalSlot& slot_;
  Probe probe_;
  std::uint64_t timeout_ns_;
  std::uint32_t epoch_ = 0;
  int thread_;
  Tile tile_;
  TaskRecord record_ = {};
  std::vector<Task> abandoned_tasks_;
};

/// Puts NaN in the launch's output tiles that were given up. No worker may still be running.
void spoil_outputs(const LaunchRequest& request, const std::vector<Task>& abandoned_tasks) {
  for (const Task& work : abandoned_tasks) {
    if (!work.is_finisher || work.stage + 1 < request.schedule.stage_count) continue;
    Tile tile(request);
    tile.begin(work);
    tile.fill_with_nan();
    tile.store_output();
  }
}

template <typename Element>
void copy_as(const ConstMatrix& source, const Matrix& target) {
  const auto* from = static_cast<const Element*>(source.data);
  auto* to = static_cast<Element*>(target.data);
  for (std::int64_t row = 0; row < target.rows; ++row) {
    for (std::int64_t column = 0; column < target.columns; ++column) {
      to[row * target.row_stride + column * target.column_stride] =
          from == nullptr ? 0 : from[row * source.row_stride + column * source.column_stride];
    }
  }
}

}  // namespace

void copy(const Copy& copy) {
  if (copy.element_bytes == 1) return copy_as<std::uint8_t>(copy.source, copy.target);
  copy_as<std::uint16_t>(copy.source, copy.target);
}

void launch(const LaunchRequest& request) {
  static const int cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  thread_local ThreadSignals signals;
  const Schedule& schedule = request.schedule;
  const Options& options = request.execution.options;
  const int resident = request.workers.value_or(std::min(cores, options.max_sms.value_or(cores)));
  TicketRules rules =
      make_ticket_rules(options.scheduler, resident, request.ticket_count(), request.flag_count());
  if (request.experts != nullptr) {
    const ExpertSchedule& experts = request.experts->schedule;
    rules = rules_for_routing(rules, schedule, experts, *experts.routing.row_tiles);
  }
  const SignalSlot slot = signals.slot_for(request.flag_count(), request.epoch);

  // Like an SM, a thread starts the next worker when its own has left.
  std::atomic<int> started = 0;
  const auto run_workers = [&](int thread) {
    Worker worker(request, slot, thread);
    for (int index = started++; index < rules.workers; index = started++) {
      worker.run(TicketSource(rules, slot, index));
    }
    return worker.abandoned_tasks();
  };
  try {
    std::vector<std::future<std::vector<Task>>> others;
    for (int thread = 1; thread < std::min(resident, rules.workers); ++thread) {
      others.push_back(std::async(std::launch::async, run_workers, thread));
    }
    std::vector<Task> abandoned_tasks = run_workers(0);
    for (auto& other : others) std::ranges::copy(other.get(), std::back_inserter(abandoned_tasks));
    spoil_outputs(request, abandoned_tasks);
  } catch (...) {  // Out of memory or threads: the draws no longer add up.
    signals.reset(0, 0);
    throw;
  }
}

std::optional<std::string> take_missed_deadline() {
  const std::scoped_lock lock(miss_mutex);
  return take_report(missed_deadline);
}

void report_absence(MissedDeadline::Awaited what, int rank, int awaited_rank) {
  const std::scoped_lock lock(miss_mutex);
  record_absence(missed_deadline, what, rank, awaited_rank);
}

}  // namespace tilepipe::cpu
