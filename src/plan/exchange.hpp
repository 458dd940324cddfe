// The small passes around a parallel block's GEMMs, as either back end receives them.
#pragma once

#include <atomic>
#include <cstdint>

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
