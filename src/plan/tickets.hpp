// The schedulers, and the signal state that they keep ready for the next launch.
#pragma once

#include <cstdint>

#include "tilepipe/device/signal.hpp"
#include "tilepipe/options.hpp"

#ifndef __CUDA_ARCH__
#include <atomic>
#endif

namespace tilepipe {

/// The start of a signal slot; its flags follow. All zeros is a valid state.
struct alignas(128) SignalHeader {
  /// The previous launch's epoch above, and this launch's draws below: one atomic gives both.
  std::uint64_t counter;
  std::uint32_t abandoned;
};

/// A slot serves one launch at a time.
struct SignalSlot {
  SignalHeader* header;
  std::uint32_t* flags;
  std::uint32_t flag_capacity;  ///< A power of two.
};

/// How one launch shares out its tickets. A worker is a cluster, or a thread on the CPU.
struct TicketRules {
  Scheduler scheduler;  ///< kAuto only for AdaptiveTickets.
  int workers;
  int ticket_count;
  int flag_count;
};

inline constexpr int kNoTicket = -1;

/// Picks the scheduler and the workers to start, where `resident` of them can run at once.
inline TicketRules make_ticket_rules(Scheduler scheduler, int resident, int ticket_count,
                                     int flag_count) {
  const bool one_each = scheduler == Scheduler::kSingleTile || ticket_count < resident;
  return {scheduler == Scheduler::kAuto ? Scheduler::kDynamic : scheduler,
          one_each ? ticket_count : resident, ticket_count, flag_count};
}

/// For TicketSource::next_by_permit(): a worker for each ticket, of which few will start.
inline TicketRules rules_for_permits(const TicketRules& rules) {
  return {Scheduler::kSingleTile, rules.ticket_count, rules.ticket_count, rules.flag_count};
}

/// One worker's supply of tickets. It must be asked until it answers kNoTicket.
class TicketSource {
 public:
  TILEPIPE_HOST_DEVICE TicketSource(const TicketRules& rules, const SignalSlot& slot, int worker)
      : rules_(rules), slot_(slot), worker_(worker) {}

  /// For counts that are known only on the device. Call it before next().
  TILEPIPE_HOST_DEVICE void set_rules(const TicketRules& rules) { rules_ = rules; }

  TILEPIPE_HOST_DEVICE int next() {
    const bool first = ticket_ == kNoTicket;
    if (rules_.scheduler == Scheduler::kStatic) {
      if (first) draw();  // For the epoch alone.
      ticket_ = first ? worker_ : ticket_ + rules_.workers;
    } else if (first || rules_.scheduler == Scheduler::kDynamic) {
      ticket_ = draw();
    } else {
      return kNoTicket;
    }
    return ticket_ < rules_.ticket_count ? ticket_ : kNoTicket;
  }

  /// In place of next(), for Cluster Launch Control. Under rules_for_permits() each
  /// worker of the launch stands for one draw. A worker makes its own, and then that of each one
  /// that `try_cancel()` keeps from starting. It leaves at the first failure, which need not mean
  /// that no work is left: the others then start as usual.
  template <typename TryCancel>
  TILEPIPE_HOST_DEVICE int next_by_permit(TryCancel try_cancel) {
    // Experts may have fewer tickets than workers. The draws past the end must still be made.
    while (ticket_ == kNoTicket || try_cancel()) {
      ticket_ = draw();
      if (ticket_ < rules_.ticket_count) return ticket_;
    }
    return kNoTicket;
  }

  /// This launch's epoch, known after the first next().
  [[nodiscard]] TILEPIPE_HOST_DEVICE std::uint32_t epoch() const { return epoch_; }

 private:
  friend class AdaptiveTickets;

  /// Returns the value from before.
  TILEPIPE_HOST_DEVICE std::uint64_t add_to_counter(std::uint64_t amount) const {
#ifdef __CUDA_ARCH__
    return atomicAdd(reinterpret_cast<unsigned long long*>(&slot_.header->counter), amount);
#else
    return std::atomic_ref(slot_.header->counter).fetch_add(amount);
#endif
  }

  TILEPIPE_HOST_DEVICE int draw() {
    const std::uint64_t drawn = add_to_counter(1);
    epoch_ = static_cast<std::uint32_t>(drawn >> 32) + 1;
    const auto number = static_cast<int>(static_cast<std::uint32_t>(drawn));
    // A dynamic worker stops at its first draw past the end; the others draw once.
    const int draws =
        rules_.workers + (rules_.scheduler == Scheduler::kDynamic ? rules_.ticket_count : 0);
    if (number + 1 == draws) prepare_next_launch();
    return number;
  }

  /// Runs after the launch's last draw, while tasks still run, so it is on no critical path.
  TILEPIPE_HOST_DEVICE void prepare_next_launch() const {
    // A flag left alone for 2^32 launches would look published. Each launch rewrites those that
    // it uses and one more in turn, so none gets that old.
    const std::uint32_t turn = epoch_ & (slot_.flag_capacity - 1);
    if (turn >= static_cast<std::uint32_t>(rules_.flag_count)) slot_.flags[turn] = epoch_;
    std::uint32_t stale = epoch_ + 1;
    const std::uint64_t counter = std::uint64_t{epoch_} << 32;
#ifdef __CUDA_ARCH__
    atomicCAS(&slot_.header->abandoned, stale, epoch_ - 1);
    atomicExch(reinterpret_cast<unsigned long long*>(&slot_.header->counter), counter);
    // The next launch draws before its grid dependency resolves, once this one's blocks have left.
    __threadfence();
#else
    std::atomic_ref(slot_.header->abandoned).compare_exchange_strong(stale, epoch_ - 1);
    std::atomic_ref(slot_.header->counter).store(counter);
#endif
  }

  TicketRules rules_;
  const SignalSlot& slot_;
  int worker_;
  int ticket_ = kNoTicket;
  std::uint32_t epoch_ = 0;
};

}  // namespace tilepipe
