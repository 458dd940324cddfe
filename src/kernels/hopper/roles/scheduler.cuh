// The scheduler role: draws tickets, turns them into tasks and posts those to the other roles.
#pragma once

#include "kernels/hopper/block.cuh"

namespace tilepipe::kernels::hopper {

/// One thread of each block plays it. Only a cluster's first block draws.
template <typename Operation>
class SchedulerRole {
 public:
  TILEPIPE_DEVICE SchedulerRole(const Block& block, const Operation& operation)
      : block_(block),
        operation_(operation),
        source_(block.parameters.rules, block.parameters.signals, block.worker()) {
    if (block.config.is_instrumented) start_ns_ = now_ns();
  }

  /// Needs no barrier, so its latency hides behind the block's set-up.
  TILEPIPE_DEVICE void draw_first() {
    if (block_.rank == 0 && !Operation::kCountsOnDevice) ticket_ = source_.next();
  }

  TILEPIPE_DEVICE void run() {
    if constexpr (Operation::kCountsOnDevice) {
      ptx::wait_for_earlier_kernels();
      source_.set_rules(operation_.count_tickets(block_));
      if (block_.rank == 0) ticket_ = source_.next();
    }
    for (std::uint32_t count = 0;; ++count) {
      if (block_.rank == 0) {
        draw(count);
      } else {
        receive(count);
      }
      post(count);
      if (ticket_ == kNoTicket) return;
    }
  }

 private:
  TILEPIPE_DEVICE void draw(std::uint32_t count) {
    SharedStorage& shared = block_.shared;
    if (count > 0) {
      // Drawing no earlier than both loaders ask keeps the work with whoever is free first. All
      // blocks ask, which also shows that the others have taken the previous ticket.
      shared.ticket_wanted.wait(count - 1);
      ticket_ = source_.next();
    }
    epoch_ = source_.epoch();
    const auto message = std::uint64_t{epoch_} << 32 | static_cast<std::uint32_t>(ticket_);
#pragma unroll
    for (int rank = 1; rank < kMaxClusterSize; ++rank) {
      if (rank < block_.schedule().cluster_size)
        ptx::send_to(rank, &shared.received_ticket, message, shared.ticket_received);
    }
  }

  TILEPIPE_DEVICE void receive(std::uint32_t count) {
    SharedStorage& shared = block_.shared;
    shared.ticket_received.arrive_expecting(sizeof(shared.received_ticket));
    shared.ticket_received.wait(count);
    ticket_ = static_cast<int>(shared.received_ticket);
    epoch_ = static_cast<std::uint32_t>(shared.received_ticket >> 32);
  }

  TILEPIPE_DEVICE void post(std::uint32_t count) {
    SharedStorage& shared = block_.shared;
    const std::uint32_t index = count % kQueueSlots;
    const Task work = ticket_ == kNoTicket ? Task{} : operation_.task(block_, ticket_);
    if (count >= kQueueSlots) shared.task_read[index].wait(count / kQueueSlots - 1);
    shared.tasks[index] = {work, ticket_, epoch_};
    shared.task_posted[index].arrive();

    if (TaskRecord* record = work.has_tile ? block_.record(ticket_) : nullptr) {
      const std::uint64_t drawn_ns = now_ns();
      ptx::wait_for_earlier_kernels();  // One of them may be clearing the records.
      record->worker = ptx::sm_number();
      record->worker_start_ns = start_ns_;
      record->drawn_ns = drawn_ns;
    }
  }

  const Block& block_;
  Operation operation_;
  TicketSource source_;
  int ticket_ = kNoTicket;
  std::uint32_t epoch_ = 0;
  std::uint64_t start_ns_ = 0;
};

}  // namespace tilepipe::kernels::hopper
