// The decode kernel's default scheduler: round-robin once all workers are seen to be running, and
// otherwise dynamic.
//
// A worker holds several short tasks at once. With dynamic draws one would take two of a stage
// while another has none, and the whole call would wait for it. Round-robin cannot do that, but it
// hangs unless every worker is resident. So the counter tells: a worker's first ticket is a draw,
// and counts as its arrival. If all arrive before anyone has had to draw again, none ever does.
#pragma once

#include <tuple>

#include "plan/tickets.hpp"

namespace tilepipe {

/// As make_ticket_rules(). It keeps kAuto if the counts fit the counter's fields.
inline TicketRules adaptive_rules(Scheduler scheduler, int resident, int ticket_count,
                                  int flag_count) {
  TicketRules rules = make_ticket_rules(scheduler, resident, ticket_count, flag_count);
  if (scheduler == Scheduler::kAuto && rules.workers < 1 << 8 &&
      ticket_count + rules.workers < 1 << 16) {
    rules.scheduler = Scheduler::kAuto;
  }
  return rules;
}

/// One worker's supply of tickets, under any scheduler. It must be asked until it answers
/// kNoTicket.
class AdaptiveTickets {
 public:
  /// A worker looks so often for the others before it draws again.
  static constexpr int kLooks = 8;

  TILEPIPE_HOST_DEVICE explicit AdaptiveTickets(const TicketSource& source, int looks = kLooks)
      : source_(source), looks_(looks) {}

  TILEPIPE_HOST_DEVICE int next() {
    int ticket = kUndecided;
    while (ticket == kUndecided) ticket = try_next();
    return ticket;
  }

  static constexpr int kUndecided = -2;

  /// One step of next(), with one access to the counter at most.
  TILEPIPE_HOST_DEVICE int try_next() {
    const TicketRules& rules = source_.rules_;
    if (rules.scheduler != Scheduler::kAuto) return source_.next();
    if (ticket_ >= rules.ticket_count) return leave();
    if (ticket_ != kNoTicket && is_round_robin()) return take(ticket_ + rules.workers);
    if (ticket_ != kNoTicket && seen(kDraw) == 0) return look_or_draw();

    const std::uint64_t amount = ticket_ == kNoTicket ? kArrival : kDraw;
    seen_ = source_.add_to_counter(amount) + amount;
    source_.epoch_ = static_cast<std::uint32_t>(seen_ >> 32) + 1;
    return take(seen(kArrival) + seen(kDraw) - 1);
  }

  /// Its tickets then depend on no other worker's progress.
  [[nodiscard]] TILEPIPE_HOST_DEVICE bool is_round_robin() const {
    return seen(kArrival) == source_.rules_.workers && seen(kDraw) == 0;
  }
  [[nodiscard]] TILEPIPE_HOST_DEVICE std::uint32_t epoch() const { return source_.epoch(); }
  /// All that its later steps depend on.
  [[nodiscard]] auto state() const { return std::tuple(seen_, ticket_, looks_, source_.ticket_); }

 private:
  /// The units of the counter's fields, below the epoch.
  static constexpr std::uint64_t kArrival = 1;
  static constexpr std::uint64_t kDeparture = 1 << 8;
  static constexpr std::uint64_t kDraw = 1 << 16;

  [[nodiscard]] TILEPIPE_HOST_DEVICE int seen(std::uint64_t unit) const {
    return static_cast<int>(seen_ / unit & (unit == kDraw ? 0xFFFF : 0xFF));
  }

  TILEPIPE_HOST_DEVICE int take(int ticket) {
    ticket_ = ticket;
    return ticket < source_.rules_.ticket_count ? ticket : kUndecided;
  }

  /// The launch's first draw must not follow the last arrival, so it is a compare-and-swap.
  TILEPIPE_HOST_DEVICE int look_or_draw() {
    const std::uint64_t expected = seen_;
    const std::uint64_t wanted = looks_ > 0 ? expected : expected + kDraw;
    if (looks_ > 0) --looks_;
#ifdef __CUDA_ARCH__
    seen_ = atomicCAS(reinterpret_cast<unsigned long long*>(&source_.slot_.header->counter),
                      expected, wanted);
#else
    std::atomic_ref(source_.slot_.header->counter).compare_exchange_strong(seen_, wanted);
#endif
    if (seen_ != expected || wanted == expected) return kUndecided;
    seen_ = wanted;
    return take(seen(kArrival));
  }

  TILEPIPE_HOST_DEVICE int leave() {
    seen_ = source_.add_to_counter(kDeparture) + kDeparture;
    if (seen(kDeparture) == source_.rules_.workers) source_.prepare_next_launch();
    return kNoTicket;
  }

  TicketSource source_;
  std::uint64_t seen_ = 0;  ///< The counter, as this worker last saw or left it.
  int ticket_ = kNoTicket;
  int looks_;
};

}  // namespace tilepipe
