// All-reduces inside a launch of the decode kernel, on a GPU and on the CPU alike.
//
// A device writes its partial sums straight into the others' inboxes. Each 64-bit word holds one
// column of two tokens and a tag, so it is its own flag and needs no fence. Every device adds the
// words in device order and empties their places. It sends a tile before it waits for that tile's
// columns, so the device that has sent the fewest columns can always go on, whatever its tiles.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "plan/rank_barrier.hpp"
#include "tilepipe/device/ordering.hpp"

namespace tilepipe {

/// After a layer's output projection, its shared expert and its block.
inline constexpr int kMaxPeerSums = 3;

/// Every word goes to every peer, so past 4 MiB for each sum a reduce-scatter is quicker.
constexpr int most_summed_words(int devices) {
  return (1 << 19) / std::max(devices - 1, 2);
}
constexpr std::int64_t summed_words(std::int64_t tokens, std::int64_t columns) {
  return ceil_div(tokens, 2) * columns;
}

struct PeerSums {
  LinkHeader* header = nullptr;
  /// Null for a device that does not need the sums. They hold zeros between calls.
  std::uint64_t* inboxes[kMaxDevices] = {};
  int device = 0;
  int devices = 0;
  int sender_words = 0;  ///< An inbox has so many for each device.
  std::uint64_t timeout_ns = 0;
  /// Without ranks, an Entry has started the call. With them the launch stands alone: it moves the
  /// epoch on and spreads a failure itself, and all ranks must give it the same `call_number`.
  RankBarrier ranks = {};
  std::uint32_t call_number = 0;
  /// These two are set when the call is lowered. Only the first device has biases.
  ConstVector biases[kMaxPeerSums] = {};
  int tile_parts = 0;  ///< In all of the launch's sums. A block of a cluster finishes one.

  [[nodiscard]] TILEPIPE_HOST_DEVICE bool stands_alone() const { return ranks.own != nullptr; }
};

/// With no barrier between launches, a peer may be one launch ahead.
constexpr std::size_t lone_inbox_words(int devices) {
  return std::size_t{2} * kMaxPeerSums * devices * most_summed_words(devices);
}

/// One thread's part in one of a launch's sums.
class PeerSum {
 public:
  struct Pair {
    float first;
    float second;
  };

  /// Evenly spaced pairs of tokens.
  struct Column {
    std::uint64_t* words;
    int word_stride;
    int place;
    int place_stride;
    int pairs;

    TILEPIPE_HOST_DEVICE void drop(int count) {
      words += count * word_stride;
      place += count * place_stride;
      pairs -= count;
    }
  };

  TILEPIPE_HOST_DEVICE PeerSum(const PeerSums& peers, int number)
      : peers_(peers), epoch_(observe(peers.header->epoch)) {
    constexpr std::uint32_t kTags = (1U << 2 * kTagBits) - 1;
    const std::uint32_t tag = (peers.stands_alone() ? peers.call_number : epoch_) % kTags + 1;
    tag_ = std::uint64_t{tag >> kTagBits} << 32 | (tag & kHalfTag);
    const int turn =
        peers.stands_alone() ? static_cast<int>(epoch_ % 2) * kMaxPeerSums + number : 0;
    first_ = turn * peers.devices * peers.sender_words;
  }

  /// Then the inboxes may hold anything, so only NaN may be sent.
  [[nodiscard]] TILEPIPE_HOST_DEVICE bool is_lost() const {
    return peers_.stands_alone() && observe<Scope::kSystem>(peers_.ranks.own->failure) != 0;
  }

  /// `place` counts columns, then pairs of tokens. Returns the word, for receive().
  [[nodiscard]] TILEPIPE_HOST_DEVICE std::uint64_t send(int place, Pair values) const {
    const std::uint64_t word =
        std::uint64_t{shortened(values.second)} << 32 | shortened(values.first) | tag_;
    for (int device = 0; device < kMaxDevices && device < peers_.devices; ++device) {
      if (device != peers_.device && peers_.inboxes[device] != nullptr)
        ProtocolOrdering::post(peers_.inboxes[device][index_of(peers_.device, place)], word);
    }
    return word;
  }

  /// Replaces each word that send() gave with the bits of its sum, or of NaN if a word never came.
  /// `report(epoch)` describes a missed deadline.
  template <typename Report>
  TILEPIPE_HOST_DEVICE void receive(Column column, Report report) const {
    // Each look at the inbox is a trip to L2, so with few peers it covers several pairs.
    while (column.pairs > 0) {
      const bool has_timed_out = peers_.devices <= 2   ? receive_some<4, 1>(column)
                                 : peers_.devices <= 4 ? receive_some<2, 3>(column)
                                                       : receive_some<1, kMaxDevices - 1>(column);
      if (has_timed_out) report(epoch_);
    }
  }

 private:
  /// In each half of a word. That leaves a value 12 significant bits, and the range of FP32.
  static constexpr int kTagBits = 12;
  static constexpr std::uint32_t kHalfTag = (1U << kTagBits) - 1;
  static constexpr std::uint64_t kTagMask = std::uint64_t{kHalfTag} << 32 | kHalfTag;

  static TILEPIPE_HOST_DEVICE std::uint32_t bits_of(float value) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    return bits;
  }
  static TILEPIPE_HOST_DEVICE std::uint32_t shortened(float value) {
    constexpr std::uint32_t kQuietNan = 0x7FC00000;
    const std::uint32_t bits = bits_of(value);
    return std::isnan(value) ? kQuietNan
                             : (bits + kHalfTag / 2 + (bits >> kTagBits & 1)) & ~kHalfTag;
  }
  static TILEPIPE_HOST_DEVICE float widened(std::uint64_t word) {
    const std::uint32_t bits = static_cast<std::uint32_t>(word) & ~kHalfTag;
    float value = 0;
    std::memcpy(&value, &bits, sizeof(value));
    return value;
  }

  /// Unlike an acquire, several of these can be in flight.
  static TILEPIPE_HOST_DEVICE std::uint64_t peek(std::uint64_t& word) {
#ifdef __CUDA_ARCH__
    std::uint64_t seen;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(seen) : "l"(&word) : "memory");
    return seen;
#else
    return ProtocolOrdering::poll(word);
#endif
  }

  [[nodiscard]] TILEPIPE_HOST_DEVICE int index_of(int sender, int place) const {
    return first_ + sender * peers_.sender_words + place;
  }

  /// Takes so many pairs from so many peers at most. Returns whether a miss is still to be
  /// reported.
  template <int kPairs, int kPeers>
  TILEPIPE_HOST_DEVICE bool receive_some(Column& column) const {
    std::uint64_t words[kPairs][kPeers] = {};
    const auto for_each_word = [&](auto visit) {
      for (int peer = 0; peer < kPeers; ++peer) {
        const int device = peer + (peer < peers_.device ? 0 : 1);
        std::uint64_t* first = peers_.inboxes[peers_.device] + index_of(device, column.place);
        for (int pair = 0; pair < kPairs; ++pair) {
          if (device < peers_.devices && pair < column.pairs)
            visit(words[pair][peer], first[pair * column.place_stride], device);
        }
      }
    };
    int missing = -1;
    bool is_foreign = false;
    const auto ready = [&] {
      for_each_word([](std::uint64_t& word, std::uint64_t& slot, int) { word = peek(slot); });
      missing = -1;
      for_each_word([&](std::uint64_t word, std::uint64_t&, int device) {
        if ((word & kTagMask) == tag_ || is_foreign) return;
        missing = device;
        // After an Entry, a call that failed may have left words behind.
        is_foreign = peers_.stands_alone() && word != 0;
      });
      return missing < 0 || is_foreign;
    };
    const WaitResult result = await({peers_.timeout_ns, &peers_.header->abandoned, epoch_}, ready,
                                    [&](bool ends) { return ends || is_lost(); });
    if (missing < 0) {
      for_each_word(
          [](std::uint64_t, std::uint64_t& slot, int) { ProtocolOrdering::post(slot, 0); });
    } else if (peers_.stands_alone() && result != WaitResult::kAbandoned) {
      fail(is_foreign, missing);
    }
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair >= column.pairs) continue;
      std::uint64_t& own = column.words[pair * column.word_stride];
      const Pair total = missing < 0 ? add_in_order(own, words[pair]) : Pair{NAN, NAN};
      own = std::uint64_t{bits_of(total.second)} << 32 | bits_of(total.first);
    }
    column.drop(kPairs);
    return result == WaitResult::kTimedOut && !peers_.stands_alone();
  }

  template <int kPeers>
  [[nodiscard]] TILEPIPE_HOST_DEVICE Pair
  add_in_order(std::uint64_t own, const std::uint64_t (&others)[kPeers]) const {
    Pair total{};
    const auto add = [&](std::uint64_t word) {
      total = {total.first + widened(word), total.second + widened(word >> 32)};
    };
    for (int peer = 0; peer < kPeers; ++peer) {
      if (peer == peers_.device) add(own);
      if (peer + 1 < peers_.devices) add(others[peer]);
    }
    if (peers_.device == kPeers) add(own);
    return total;
  }

  /// The peers hear of it before any NaN of this rank's can reach them.
  TILEPIPE_HOST_DEVICE void fail(bool is_foreign, int culprit) const {
    using Awaited = MissedDeadline::Awaited;
    std::uint32_t& failure = peers_.ranks.own->failure;
    if (observe<Scope::kSystem>(failure) == 0) {
      publish<Scope::kSystem>(
          failure,
          failure_code(is_foreign ? Awaited::kSameCall : Awaited::kRank, peers_.device, culprit));
    }
    spread_failure(peers_.ranks);
    fence_before_marks<Scope::kSystem>();
  }

  const PeerSums& peers_;
  std::uint32_t epoch_;
  std::uint64_t tag_;
  int first_;
};

/// One thread calls it once `parts` of a tile have their sums. The last ends a launch that stands
/// alone, and reports what any rank has found wrong.
TILEPIPE_HOST_DEVICE void end_parts(const PeerSums& peers, int parts, MissedDeadline& record) {
  if (!peers.stands_alone()) return;
  DeviceSignals& own = *peers.ranks.own;
  for (; parts > 0; --parts) {
    if (static_cast<int>(ProtocolOrdering::arrive(own.summed_parts)) + 1 == peers.tile_parts) break;
  }
  if (parts == 0) return;
  const std::uint32_t epoch = observe(own.header.epoch);
  mark(own.summed_parts, 0);
  mark(own.header.abandoned, epoch);
  mark(own.header.epoch, epoch + 1);
  if (const std::uint32_t code = observe<Scope::kSystem>(own.failure); code != 0) {
    const RankFailure failure = decode_failure(code);
    record_absence(record, failure.what, failure.rank, failure.culprit);
  }
}

}  // namespace tilepipe
