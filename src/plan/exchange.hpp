// The small passes around a parallel block's GEMMs, as either back end receives them.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/experts.hpp"
#include "plan/rank_barrier.hpp"

namespace tilepipe {

/// Every target = act(the addends in order + bias). All have the same shape and aligned rows, and a
/// target may be an addend.
struct Sum {
  /// One for each device, and a residual.
  static constexpr int kMaxAddends = kMaxDevices + 1;

  DType dtype = DType::kBFloat16;
  Activation activation = Activation::kIdentity;
  int addend_count = 0;
  int target_count = 0;
  ConstMatrix addends[kMaxAddends] = {};
  Matrix targets[kMaxDevices] = {};
  const void* bias = nullptr;    ///< Dense and aligned.
  LinkHeader* header = nullptr;  ///< If set, an abandoned call writes NaN.
  /// If set, each row has a byte there, with a bit for each addend or target that takes part.
  const std::uint8_t* addend_masks = nullptr;
  const std::uint8_t* target_masks = nullptr;
};

TILEPIPE_HOST_DEVICE unsigned mask_of(const std::uint8_t* masks, std::int64_t row) {
  return masks == nullptr ? ~0U : masks[row];
}

/// Tells all ranks which experts this one's tokens have chosen, and finds the ranks that each token
/// must go to.
struct SharedChoices {
  DType dtype = DType::kBFloat16;
  Choices choices = {};     ///< They have no map.
  ConstVector owners = {};  ///< The rank of each expert, or -1, as dense int32.
  int ranks = 0;
  std::int32_t* ids[kMaxDevices] = {};
  float* weights[kMaxDevices] = {};
  std::uint8_t* masks = nullptr;

  [[nodiscard]] TILEPIPE_HOST_DEVICE int slots() const {
    return static_cast<int>(choices.ids.rows * choices.ids.columns);
  }

  /// `widen` converts from `dtype`.
  template <typename Widen>
  TILEPIPE_HOST_DEVICE void share(int slot, Widen widen) const {
    const auto top_k = static_cast<int>(choices.ids.columns);
    const int token = slot / top_k;
    const auto id_of = [&](int choice) {
      return choices.expert(token, choice, static_cast<int>(owners.size));
    };
    const int id = id_of(slot % top_k);
    const float weight = choices.weight(token, slot % top_k, widen);
    for (int rank = 0; rank < ranks; ++rank) {
      ids[rank][slot] = id;
      weights[rank][slot] = weight;
    }
    if (slot % top_k != 0) return;
    unsigned mask = 0;
    for (int choice = 0; choice < top_k; ++choice) {
      const int other = id_of(choice);
      const int owner = other < 0 ? -1 : static_cast<const std::int32_t*>(owners.data)[other];
      if (owner >= 0) mask |= 1U << owner;
    }
    masks[token] = static_cast<std::uint8_t>(mask);
  }
};

/// A sum, once the ranks have met if the barrier has any.
struct SumAfterBarrier {
  Sum sum;
  RankBarrier barrier = {};
};

/// Starts a call on one device.
struct Entry {
  DeviceSignals* signals = nullptr;
  std::uint32_t* flags = nullptr;
  std::uint32_t flag_count = 0;  ///< At least one.
  RankBarrier barrier = {};
  StampSource stamp = {};
};

/// Ends a call on one rank. If the group is lost, it reports that and fills `out` with NaN.
struct Exit {
  RankBarrier barrier = {};
  bool has_voted = false;
  Matrix out = {};
  MissedDeadline* miss_record = nullptr;
};

/// Moves the epoch on. It also freshens one flag, so that none grows 2^32 calls old and looks
/// published. A peer may be publishing that very flag, and must win.
TILEPIPE_HOST_DEVICE void advance_epoch(const Entry& entry) {
  LinkHeader& header = entry.signals->header;
  const std::uint32_t previous = header.epoch;
  header = {previous + 1, previous};

  constexpr std::uint32_t kOldAge = 1U << 30;
  std::uint32_t& flag = entry.flags[previous % entry.flag_count];
  std::uint32_t seen = observe<Scope::kSystem>(flag);
  if (previous + 1 - seen < kOldAge) return;
#ifdef __CUDA_ARCH__
  atomicCAS_system(&flag, seen, previous);
#else
  std::atomic_ref(flag).compare_exchange_strong(seen, previous);
#endif
}

}  // namespace tilepipe
