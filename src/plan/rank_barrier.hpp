// How the ranks of a group wait for one another's steps, on a GPU and on the CPU alike.
//
// Each rank writes how far it has got into the others' memory. Every call begins and ends with a
// barrier of all, and a rank that has given up never reports progress again. So a rank that passes
// the last barrier knows that all steps ran on whole inputs, and that its buffers are free.
#pragma once

#include <cstdint>

#include "plan/call_stamp.hpp"
#include "plan/links.hpp"
#include "plan/missed_deadline.hpp"
#include "tilepipe/device/signal.hpp"

namespace tilepipe {

/// A progress word holds the number of the call, and below it a position within the call.
inline constexpr int kPositionBits = 20;
inline constexpr std::uint32_t kEntered = 1;
inline constexpr std::uint32_t kFinished = (1U << kPositionBits) - 1;

constexpr std::uint32_t position_after(int step) {
  return kEntered + 1 + step;
}

/// One device's signals, in its own memory. Only a group uses more than the header.
struct DeviceSignals {
  LinkHeader header;
  std::uint32_t calls;
  std::uint32_t is_inside_call;
  std::uint32_t failure;       ///< From failure_code(), by any rank. It is never cleared.
  std::uint32_t summed_parts;  ///< Of the launch that is running (peer_sums.hpp).
  std::uint32_t progress[kMaxDevices];
  CallStamp stamps[kMaxDevices];
  /// Its own stamp and the negative of that. Ranks that share no memory take their maxima by NCCL.
  CallStamp vote[2];
};

/// In mapped host memory, for the thread that aborts NCCL, which has no deadline of its own.
struct CollectiveWatch {
  std::uint64_t timeout_ns;
  std::uint32_t call;  ///< Odd, and new for each call. Zero between calls.
  std::uint32_t is_lost;
  std::uint32_t is_aborted;
};

struct RankBarrier {
  DeviceSignals* own = nullptr;            ///< Null outside a group.
  DeviceSignals* peers[kMaxDevices] = {};  ///< Null for itself, and where no memory is shared.
  CollectiveWatch* watch = nullptr;
  std::uint64_t timeout_ns = 0;
  int rank = 0;
  /// Who is to blame when tiles or an all-reduce do not come, if that is clear.
  int only_peer = -1;
  /// This rank's position, for each peer that needs it.
  std::uint32_t signalled[kMaxDevices] = {};
  std::uint32_t awaited[kMaxDevices] = {};  ///< The position that each peer must have reached.
  bool votes = false;
};

/// All ranks signal and await that position.
inline RankBarrier meeting_at(RankBarrier barrier, std::uint32_t position) {
  for (int peer = 0; peer < kMaxDevices; ++peer) {
    if (barrier.peers[peer] != nullptr) barrier.signalled[peer] = barrier.awaited[peer] = position;
  }
  return barrier;
}

/// What `rank` found wrong with `culprit`, which is -1 if it cannot tell.
TILEPIPE_HOST_DEVICE std::uint32_t failure_code(MissedDeadline::Awaited what, int rank,
                                                int culprit) {
  return static_cast<std::uint32_t>(what) << 16 | rank << 8 | (culprit + 1);
}

/// Makes a failure of any kind known to all ranks, and returns its code or zero.
TILEPIPE_HOST_DEVICE std::uint32_t spread_failure(const RankBarrier& barrier,
                                                  bool has_failed = false) {
  DeviceSignals& own = *barrier.own;
  has_failed |= observe(own.header.abandoned) == own.header.epoch;
  has_failed |= barrier.watch != nullptr && observe<Scope::kSystem>(barrier.watch->is_aborted) != 0;
  std::uint32_t failure = observe<Scope::kSystem>(own.failure);
  if (failure == 0 && !has_failed) return 0;
  if (failure == 0)
    failure = failure_code(MissedDeadline::Awaited::kRank, barrier.rank, barrier.only_peer);
  publish(own.header.abandoned, own.header.epoch);
  publish<Scope::kSystem>(own.failure, failure);
  for (DeviceSignals* peer : barrier.peers) {
    if (peer != nullptr) publish<Scope::kSystem>(peer->failure, failure);
  }
  if (barrier.watch != nullptr) publish<Scope::kSystem>(barrier.watch->is_lost, 1);
  return failure;
}

/// A barrier's first part, by one thread. False if the group is lost, and nobody may be told.
TILEPIPE_HOST_DEVICE bool open_barrier(const RankBarrier& barrier) {
  const bool is_lost = spread_failure(barrier) != 0;
  if (barrier.votes) {
    DeviceSignals& own = *barrier.own;
    own.vote[0] = own.stamps[barrier.rank];
    own.vote[1] = negated(own.vote[0]);
    if (is_lost) own.vote[0].tokens = INFINITY;
  }
  return !is_lost;
}

TILEPIPE_HOST_DEVICE void signal_peer(const RankBarrier& barrier, int peer) {
  const std::uint32_t position = barrier.signalled[peer];
  if (position == 0) return;
  DeviceSignals& other = *barrier.peers[peer];
  if (position == kEntered) other.stamps[barrier.rank] = barrier.own->stamps[barrier.rank];
  publish<Scope::kSystem>(other.progress[barrier.rank],
                          barrier.own->calls << kPositionBits | position);
}

/// Notes a failure if the stamps differ.
TILEPIPE_HOST_DEVICE void compare_stamps(const RankBarrier& barrier, const CallStamp& one,
                                         const CallStamp& other, int peer) {
  if (is_same_call(one, other)) return;
  const MissedDeadline::Awaited what = one.tokens == INFINITY ? MissedDeadline::Awaited::kRank
                                       : one.tokens != other.tokens
                                           ? MissedDeadline::Awaited::kTokenCount
                                           : MissedDeadline::Awaited::kSameCall;
  publish<Scope::kSystem>(barrier.own->failure, failure_code(what, barrier.rank, peer));
}

/// Waits for one peer. spread_failure() must follow before this rank's next step.
TILEPIPE_HOST_DEVICE void await_peer(const RankBarrier& barrier, int peer) {
  const std::uint32_t position = barrier.awaited[peer];
  if (position == 0) return;
  DeviceSignals& own = *barrier.own;
  const std::uint32_t wanted = own.calls << kPositionBits | position;
  bool is_lost = false;
  const WaitResult result = await(
      Deadline{barrier.timeout_ns, &own.header.abandoned, own.header.epoch},
      [&] {
        const std::uint32_t seen = observe<Scope::kSystem>(own.progress[peer]);
        if (static_cast<std::int32_t>(seen - wanted) >= 0) return true;
        return is_lost = observe<Scope::kSystem>(own.failure) != 0;
      },
      [](bool decision) { return decision; });
  if (result == WaitResult::kTimedOut) {
    publish<Scope::kSystem>(own.failure,
                            failure_code(MissedDeadline::Awaited::kRank, barrier.rank, peer));
  }
  if (result == WaitResult::kReady && !is_lost && position == kEntered) {
    compare_stamps(barrier, own.stamps[barrier.rank], own.stamps[peer], peer);
  }
}

/// A call's first act on each rank, once the epoch has moved on.
TILEPIPE_HOST_DEVICE void begin_call(const RankBarrier& barrier, const CallStamp& stamp) {
  DeviceSignals& own = *barrier.own;
  own.stamps[barrier.rank] = stamp;
  // An error on the host cut the last call short, and the peers must not take it for finished.
  if (own.is_inside_call != 0) spread_failure(barrier, /*has_failed=*/true);
  own.is_inside_call = 1;
  ++own.calls;
  if (barrier.watch != nullptr) {
    barrier.watch->timeout_ns = barrier.timeout_ns;
    publish<Scope::kSystem>(barrier.watch->call, 2 * own.calls + 1);
  }
}

/// Its last act. Returns the failure, after which the output must become NaN, or zero.
TILEPIPE_HOST_DEVICE std::uint32_t end_call(const RankBarrier& barrier, bool has_voted) {
  DeviceSignals& own = *barrier.own;
  if (has_voted && spread_failure(barrier) == 0) {
    compare_stamps(barrier, own.vote[0], negated(own.vote[1]), barrier.only_peer);
  }
  const std::uint32_t failure = spread_failure(barrier);
  own.is_inside_call = 0;
  if (barrier.watch != nullptr) publish<Scope::kSystem>(barrier.watch->call, 0);
  return failure;
}

/// A failure_code() taken apart, as record_absence() takes it.
struct RankFailure {
  MissedDeadline::Awaited what;
  int rank;
  int culprit;
};

TILEPIPE_HOST_DEVICE RankFailure decode_failure(std::uint32_t code) {
  return {static_cast<MissedDeadline::Awaited>(code >> 16), static_cast<int>(code >> 8 & 0xFF),
          static_cast<int>(code & 0xFF) - 1};
}

}  // namespace tilepipe
