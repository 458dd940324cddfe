// The role that draws a cluster's tickets, and posts them to all of its blocks.
#pragma once

#include "kernels/common/choose_experts.cuh"
#include "kernels/decode/flag_watcher.cuh"
#include "plan/adaptive_tickets.hpp"

namespace tilepipe::kernels::decode {

/// One thread of the cluster's first block uses it.
template <typename Block>
class TicketQueue {
 public:
  TILEPIPE_DEVICE TicketQueue(const Block& block, AdaptiveTickets& source)
      : block_(block), source_(source) {}

  /// Returns the next ticket, unless this was kNoTicket.
  TILEPIPE_DEVICE int post(int ticket) {
    auto& shared = block_.shared;
    (slot_ - kQueueSlots).wait(shared.ticket_read);
    const auto message = std::uint64_t{source_.epoch()} << 32 | static_cast<std::uint32_t>(ticket);
#pragma unroll 1
    for (int rank = 0; rank < block_.schedule().cluster_size; ++rank) {
      shared.ticket_posted[slot_.place].arrive_expecting_in(rank, sizeof(message));
      ptx::send_to(rank, &shared.tickets[slot_.place], message, shared.ticket_posted[slot_.place]);
    }
    if (ticket == kNoTicket) return ticket;
    // Drawing no earlier than the loader asks keeps the work with whoever is free first.
    if (!source_.is_round_robin()) shared.ticket_wanted.wait(count_);
    ++count_;
    slot_ = slot_ + 1;
    return source_.next();
  }

  /// The block must outlast the others' arrivals at it.
  TILEPIPE_DEVICE void drain() const {
#pragma unroll 1
    for (int age = kQueueSlots - 1; age > 0; --age) (slot_ - age).wait(block_.shared.ticket_read);
  }

 private:
  const Block& block_;
  AdaptiveTickets& source_;
  Cursor<kQueueSlots> slot_;
  std::uint32_t count_ = 0;
};

inline constexpr int kMostRepeatedExperts = 128;  ///< The scheduler has registers for no more.

/// Whether each cluster repeats the choice from the logits, which saves a hand-over. A second token
/// would take as long as that.
TILEPIPE_DEVICE bool repeats_choice(const auto& block) {
  const ExpertParameters& parameters = block.experts();
  return block.schedule().choosing_stage > 0 && block.schedule().tokens == 1 &&
         parameters.choice.experts <= kMostRepeatedExperts && !parameters.choices.has_map;
}

/// As find_active() on the host, into the block's own shared memory.
TILEPIPE_DEVICE void list_active_experts(const auto& block) {
  const ExpertParameters& parameters = block.experts();
  auto& shared = block.shared;
  const int lane = block.lane;
  if (lane < kMaxDecodeExperts / 32) shared.chosen[lane] = 0;
  __syncwarp();
  const auto top_k = static_cast<unsigned>(parameters.choices.ids.columns);
  const auto note = [&](int id) {
    if (id >= 0) atomicOr(&shared.chosen[id / 32], 1U << (id % 32));
  };
  if (repeats_choice(block)) {
    const int id =
        TokenScores<kMostRepeatedExperts / 32>(parameters.choice, 0, lane, /*is_poisoned=*/false)
            .choose();
    note(lane < top_k ? id : -1);
  } else {
#pragma unroll 2
    for (unsigned slot = lane; slot < block.schedule().tokens * top_k; slot += 32)
      note(parameters.choices.expert(slot / top_k, slot % top_k, parameters.experts));
  }
  __syncwarp();
  int count = 0;
#pragma unroll 4
  for (int first = 0; first < parameters.experts; first += 32) {
    const std::uint32_t bits = shared.chosen[first / 32];
    if ((bits >> lane & 1) != 0)
      shared.active.ids[count + __popc(bits & ((1U << lane) - 1))] = first + lane;
    count += __popc(bits);
  }
  shared.active.count = count;
  __syncwarp();
}

/// With one list, the cluster's blocks agree on their tasks even after a missed deadline.
TILEPIPE_DEVICE void share_active_experts(const auto& block) {
  auto& shared = block.shared;
  auto* words = reinterpret_cast<std::uint64_t*>(&shared.active);
  const int count =
      ceil_div(static_cast<int>(sizeof(int) + shared.active.count * sizeof(std::int16_t)), 8);
  shared.experts_known.arrive_if(block.lane == 0);
#pragma unroll 1
  for (int rank = 1; rank < block.schedule().cluster_size; ++rank) {
    if (block.is_poisoned()) ptx::store_in(rank, &shared.poisoned, 1, block.lane == 0);
    if (block.lane == 0) shared.experts_known.arrive_expecting_in(rank, 8 * count);
    __syncwarp();
#pragma unroll 1
    for (int word = block.lane; word < count; word += 32)
      ptx::send_to(rank, words + word, words[word], shared.experts_known);
  }
  __syncwarp();
}

/// Math warps fetch a task's scales as they start it, and could not hide DRAM's latency.
TILEPIPE_DEVICE void prefetch_expert_scales(const auto& block) {
  const ExpertParameters& parameters = block.experts();
  const auto prefetch = [&](const StackOperands& stack, int expert) {
#pragma unroll 1
    for (int byte = 128 * block.lane; byte < stack.prefetched_bytes; byte += 128 * 32)
      ptx::prefetch_line(stack.scales + expert * stack.scale_bytes + byte);
  };
#pragma unroll 1
  for (int slot = block.worker(); slot < block.shared.active.count;
       slot += parameters.rules.workers) {
    prefetch(parameters.up, block.shared.active.ids[slot]);
    prefetch(parameters.down, block.shared.active.ids[slot]);
  }
  __syncwarp();
}

/// Draws on past the tiles of empty slots.
TILEPIPE_DEVICE int skip_empty(const auto& block, AdaptiveTickets& source, int ticket) {
  const DecodeSchedule& schedule = block.schedule();
#pragma unroll 1
  for (; ticket != kNoTicket; ticket = source.next()) {
    const Task work = task(schedule, block.shared.active.count, ticket, 0);
    if (work.has_tile) break;
    // A flag that no launch wrote would look published once the epoch has wrapped. After a miss the
    // slot may not be empty, and its readers must miss too.
    const int first = block.is_poisoned() ? -1 : published_flag(schedule, work);
#pragma unroll 1
    for (int owner = 0; first >= 0 && owner < schedule.owners; ++owner)
      __stcg(block.parameters.signals.flags + first + owner, source.epoch());
  }
  return ticket;
}

/// The warp of the cluster's first block plays it. Its first lane has drawn `ticket` already.
template <typename Block>
TILEPIPE_DEVICE void run_scheduler(const Block& block, AdaptiveTickets& source, int ticket) {
  const DecodeSchedule& schedule = block.schedule();
  TicketQueue queue(block, source);
  if constexpr (Block::kHasExperts) {
#pragma unroll 1
    while (ticket != kNoTicket && ticket < schedule.first_expert_ticket)
      ticket = queue.post(ticket);
    __syncwarp();
    if (const int first = __shfl_sync(~0U, ticket, 0); first != kNoTicket) {
      ptx::wait_for_earlier_kernels();
      const Assignment waiting{task(schedule, first, 0), first,
                               __shfl_sync(~0U, source.epoch(), 0)};
      const int awaited = repeats_choice(block) ? schedule.stages[schedule.choosing_stage].source
                                                : schedule.choosing_stage;
      FlagWatcher(block).await_columns(waiting, awaited, INT_MAX);
      // A choice that missed its input has NaN weights, but a map may leave all of them out.
      if (block.experts().choices.has_map &&
          observe(block.parameters.signals.header->abandoned) == waiting.epoch) {
        block.shared.poisoned = 1;
      }
      list_active_experts(block);
      prefetch_expert_scales(block);
      ticket = skip_empty(block, source, ticket);
      __syncwarp();
      // A block that gets no further task would leave while the list is on its way.
      if (__shfl_sync(~0U, ticket, 0) != kNoTicket) share_active_experts(block);
    }
  }
  if (block.lane != 0) return;
#pragma unroll 1
  for (;;) {
    const int next = queue.post(ticket);
    if (ticket == kNoTicket) break;
    ticket = Block::kHasExperts ? skip_empty(block, source, next) : next;
  }
  queue.drain();
}

}  // namespace tilepipe::kernels::decode
