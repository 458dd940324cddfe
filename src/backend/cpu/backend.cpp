#include "backend/cpu/backend.hpp"

#include <algorithm>
#include <optional>
#include <thread>
#include <vector>

#include "backend/cpu/rows.hpp"
#include "backend/cpu/tile.hpp"
#include "backend/cpu/workers.hpp"

namespace tilepipe::cpu {
namespace {

/// Plays one cluster: it draws a ticket and runs the task of each rank in turn.
class Worker {
 public:
  Worker(const LaunchRequest& request, const SignalSlot& slot, int thread)
      : request_(request),
        bound_(request.bound),
        schedule_(request.schedule),
        slot_(slot),
        probe_(request.probe.value_or(Probe{})),
        timeout_ns_(timeout_ns(request.execution)),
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
        if (work.kind == StageKind::kRowPass) {
          run_norm_task(work, ticket);
        } else if (work.kind == StageKind::kGemm) {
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
      combine({bound_.chain.dtype, bound_.outputs[1], experts.routing.places,
               request_.experts->operands.choices, bound_.chain.out},
              item, is_ready);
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
      record_miss(*request_.miss_record, schedule_, work, flag, epoch_, seen);
    });
  }

  bool await_link(const Task& work, const LinkFlags& flags, FlagRange blocks) {
    if (flags.first == nullptr) return true;
    const std::uint32_t epoch = bound_.links->header->epoch;
    return await_all(flags.row(work.row_tile), blocks, epoch, [&](int block, std::uint32_t seen) {
      record_link_miss(*request_.miss_record, bound_.links->device, work, block, epoch, seen);
    });
  }

  bool await_all(std::uint32_t* flags, FlagRange range, std::uint32_t epoch,
                 const MissReport& report) {
    return probe_.skip_waits || await_flags(deadline(), flags, range, epoch, report, record_);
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

}  // namespace

void launch(const LaunchRequest& request) {
  const int threads = resident_threads(request);
  TicketRules rules = make_ticket_rules(request.execution.options.scheduler, threads,
                                        request.ticket_count(), request.flag_count());
  if (request.experts != nullptr) {
    const ExpertSchedule& experts = request.experts->schedule;
    rules = rules_for_routing(rules, request.schedule, experts, *experts.routing.row_tiles);
  }
  std::vector<std::optional<Worker>> workers(std::min(threads, rules.workers));
  run_workers(request, rules, request.flag_count(),
              [&](int thread, const SignalSlot& slot, const TicketSource& tickets) {
                if (!workers[thread]) workers[thread].emplace(request, slot, thread);
                workers[thread]->run(tickets);
              });
  for (const std::optional<Worker>& worker : workers) {
    if (worker) spoil_outputs(request, worker->abandoned_tasks());
  }
}

}  // namespace tilepipe::cpu
