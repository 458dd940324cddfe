// The scheduler role: draws tickets, turns them into tasks and posts those to the other roles.
#pragma once

#include "kernels/chain/block.cuh"

namespace tilepipe::kernels {

/// One thread of each block plays it. Only a cluster's first block draws.
class SchedulerRole {
 public:
  __device__ __forceinline__ explicit SchedulerRole(const Block& block)
      : block_(block), source_(block.parameters.rules, block.parameters.signals, block.worker()) {
    if (block.instrumented) start_ns_ = now_ns();
  }

  /// Needs no barrier, so its latency hides behind the block's set-up.
  __device__ __forceinline__ void draw_first() {
    if (block_.rank == 0 && block_.form != Form::kExperts) ticket_ = source_.next();
  }

  __device__ __forceinline__ void run() {
    if (block_.form == Form::kExperts) await_routing();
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
  /// Only the routing says how many tickets there are.
  __device__ __forceinline__ void await_routing() {
    ptx::wait_for_earlier_kernels();
    const ExpertSchedule& experts = block_.experts->schedule;
    row_tiles_ = __ldcg(experts.routing.row_tiles);
    source_.set_rules(
        rules_for_routing(block_.parameters.rules, block_.schedule(), experts, row_tiles_));
    if (block_.rank == 0) ticket_ = source_.next();
  }

  __device__ __forceinline__ void draw(std::uint32_t count) {
    SharedStorage& shared = block_.shared;
    if (count > 0) {
      // Drawing no earlier than both loaders ask keeps the work with whoever is free first. Both
      // blocks ask, which also shows that the second has taken the previous ticket.
      shared.ticket_wanted.wait(count - 1);
      ticket_ = source_.next();
    }
    epoch_ = source_.epoch();
    if (block_.is_in_cluster()) {
      ptx::send_to(1, &shared.received_ticket,
                   std::uint64_t{epoch_} << 32 | static_cast<std::uint32_t>(ticket_),
                   shared.ticket_received);
    }
  }

  __device__ __forceinline__ void receive(std::uint32_t count) {
    SharedStorage& shared = block_.shared;
    shared.ticket_received.arrive_expecting(sizeof(shared.received_ticket));
    shared.ticket_received.wait(count);
    ticket_ = static_cast<int>(shared.received_ticket);
    epoch_ = static_cast<std::uint32_t>(shared.received_ticket >> 32);
  }

  __device__ __forceinline__ void post(std::uint32_t count) {
    SharedStorage& shared = block_.shared;
    const std::uint32_t index = count % kMailSlots;
    const Task work = ticket_ == kNoTicket ? Task{} : block_.task_of(ticket_, row_tiles_);
    if (count >= kMailSlots) shared.mail_read[index].wait(count / kMailSlots - 1);
    shared.mail[index] = {work, ticket_, epoch_};
    shared.mail_posted[index].arrive();

    if (TaskRecord* record = work.has_tile ? block_.record(ticket_) : nullptr) {
      const std::uint64_t drawn_ns = now_ns();
      ptx::wait_for_earlier_kernels();  // One of them may be clearing the records.
      record->worker = cuda::ptx::get_sreg_smid();
      record->worker_start_ns = start_ns_;
      record->drawn_ns = drawn_ns;
    }
  }

  const Block& block_;

  int row_tiles_ = 0;
  TicketSource source_;
  int ticket_ = kNoTicket;
  std::uint32_t epoch_ = 0;
  std::uint64_t start_ns_ = 0;
};

}  // namespace tilepipe::kernels
