// One thread block's shared memory, and the context that all of its roles share.
#pragma once

#include <cstdint>

#include "kernels/common/add_norm.cuh"
#include "kernels/decode/parameters.hpp"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels::decode {

inline constexpr int kMathWarps = 8;
inline constexpr int kEpilogueWarps = kAddNormWarps;
inline constexpr int kEpilogueThreads = 32 * kEpilogueWarps;
/// Small tasks fit in the ring several at a time.
inline constexpr int kQueueSlots = 8;
inline constexpr int kPanelBytes = kPanelRows * kBlockRowBytes;
/// One block's partials for one pair of tokens: 16 bytes for each two of the tile's rows.
inline constexpr int kPairBytes = 2 * kPanelRows * 2 * sizeof(float);

/// `kTokens` is the width of the matrix instruction.
template <int kTokens>
struct SharedStorage {
  static constexpr int kPairs = kTokens / 2;
  static constexpr int kSlots = decode_slots(kTokens);
  static constexpr int kBoxBytes = kTokens * kBlockRowBytes;
  static constexpr int kPartialBytes = kPairs * kPairBytes;
  static_assert(kPairs >= kMaxDecodeCluster);
  static constexpr int kBoxes = (224 * 1024 - kSlots * 2 * kPanelBytes - kPartialBytes) / kBoxBytes;

  /// wgmma reads whole panels and boxes. What no load has filled is in rows and tokens of its own,
  /// which are never stored.
  alignas(1024) std::uint8_t panels[kSlots][2][kPanelBytes];
  /// A ring of its own, so that the weights which wait for a hand-over keep no room for an input.
  alignas(1024) std::uint8_t boxes[kBoxes][kBoxBytes];
  /// By sender, then by this block's pair of tokens.
  alignas(1024) std::uint8_t partials[kPartialBytes];

  ptx::Barrier weights_filled[kSlots];
  ptx::Barrier inputs_filled[kSlots];
  ptx::Barrier step_released[kSlots];
  ptx::Barrier partials_filled;
  ptx::Barrier partials_released;  ///< In every block that gets some.

  ptx::Barrier ticket_posted[kQueueSlots];
  /// Only the first block's counts. The weight loaders, the math warps and the publishers arrive:
  /// a publisher follows its block's other roles.
  ptx::Barrier ticket_read[kQueueSlots];
  ptx::Barrier task_stored[kQueueSlots];
  ptx::Barrier input_seen[kQueueSlots];  ///< All the flags of that task's input are published.
  ptx::Barrier ticket_wanted;
  std::uint64_t tickets[kQueueSlots];  ///< With the epoch in the upper half.

  float2 inverse_rms[kPairs];  ///< Of the input, for this block's pairs of tokens.
  AddNormTotals totals;
  /// Set once an input has missed its deadline. From then on every tile is stored as NaN.
  std::uint32_t poisoned;

  // The rest is for launches with experts.
  ptx::Barrier experts_known;
  ActiveExperts active;
  std::uint32_t chosen[kMaxDecodeExperts / 32];  ///< A bit for each expert.
  float2 shares[kPairs];  ///< What a tile's values are multiplied by, as `inverse_rms`.

  /// One thread of each warp but the first four sets up a share.
  TILEPIPE_DEVICE void init_share(int share, const DecodeSchedule& schedule) {
    static_assert(kSlots <= kMathWarps + kEpilogueWarps);
    if (share < kSlots) {
      weights_filled[share].init(1);
      inputs_filled[share].init(1);
      step_released[share].init(kMathWarps);
    }
    if (share < kQueueSlots) {
      ticket_posted[share].init(1);
      ticket_read[share].init((kMathWarps + 2) * schedule.cluster_size);
      task_stored[share].init(kEpilogueWarps);
      input_seen[share].init(1);
    } else if (share == kQueueSlots) {
      partials_filled.init(1 + kMathWarps);
      partials_released.init(kEpilogueWarps * schedule.owners);
      ticket_wanted.init(1);
      experts_known.init(1);
      poisoned = 0;
    }
    ptx::publish_barriers();
    ptx::fence_shared_for_tma();
  }
};

/// A place in a ring of kSize, and how often it has been passed.
template <int kSize>
struct Cursor {
  int place = 0;
  std::uint32_t lap = 0;

  /// By up to kSize either way. Places before the first count as over.
  TILEPIPE_DEVICE Cursor operator+(int distance) const {
    const int moved = place + distance;
    return moved >= kSize ? Cursor{moved - kSize, lap + 1} : Cursor{moved, lap};
  }
  TILEPIPE_DEVICE Cursor operator-(int distance) const {
    const int moved = place - distance;
    return moved < 0 ? Cursor{moved + kSize, lap - 1} : Cursor{moved, lap};
  }
  TILEPIPE_DEVICE void wait(ptx::Barrier (&barriers)[kSize]) const { barriers[place].wait(lap); }
  TILEPIPE_DEVICE bool has_passed(ptx::Barrier (&barriers)[kSize]) const {
    return barriers[place].has_passed(lap);
  }
};

/// The ring of inputs, as the loader and the math warps both walk it. It starts over whenever a
/// step's count of boxes changes.
template <typename Shared>
class InputRing {
 public:
  /// True if it started over.
  TILEPIPE_DEVICE bool start_task(const DecodeStageSchedule& stage) {
    const int boxes = stage.step_columns() / kBoxColumns;
    if (boxes == boxes_) return false;
    boxes_ = boxes;
    offset_ = 0;
    return true;
  }
  TILEPIPE_DEVICE int boxes() const { return boxes_; }
  /// The most steps that it holds.
  TILEPIPE_DEVICE int depth() const { return min(Shared::kBoxes >> (boxes_ / 2), Shared::kSlots); }
  TILEPIPE_DEVICE int offset() const { return offset_; }
  /// By up to depth() steps.
  TILEPIPE_DEVICE void advance(int steps = 1) {
    static_assert(Shared::kBoxes % 4 == 0);
    offset_ += steps * boxes_ * Shared::kBoxBytes;
    if (offset_ >= Shared::kBoxes * Shared::kBoxBytes)
      offset_ -= Shared::kBoxes * Shared::kBoxBytes;
  }

 private:
  int boxes_ = 0;
  int offset_ = 0;
};

struct Assignment {
  Task task;
  int ticket;  ///< kNoTicket tells the roles to leave.
  std::uint32_t epoch;
  Cursor<kQueueSlots> slot;
};

template <DType kType, int kWidth, bool kExperts, bool kFourBits>
struct Block {
  static constexpr DType kDType = kType;
  static constexpr int kTokens = kWidth;
  static constexpr bool kHasExperts = kExperts;
  static constexpr bool kHasFourBits = kFourBits;
  using Shared = SharedStorage<kTokens>;
  using StepCursor = Cursor<Shared::kSlots>;
  static_assert(sizeof(Shared) <= kSharedBytes);

  const Parameters& parameters;
  Shared& shared;
  int rank;
  int lane;

  TILEPIPE_DEVICE const DecodeSchedule& schedule() const { return parameters.schedule; }
  /// The number of this block's cluster.
  TILEPIPE_DEVICE int worker() const {
    return static_cast<int>(blockIdx.x) >> schedule().cluster_shift;
  }
  /// From one sender's partials to the next one's.
  TILEPIPE_DEVICE int sender_bytes() const {
    return Shared::kPartialBytes >> schedule().cluster_shift;
  }
  TILEPIPE_DEVICE bool is_poisoned() const {
    return *static_cast<volatile std::uint32_t*>(&shared.poisoned) != 0;
  }

  TILEPIPE_DEVICE const ExpertParameters& experts() const {
    static_assert(kHasExperts);
    return static_cast<const ExpertParameters&>(parameters);
  }
  /// The scales of that panel of a task with 4-bit weights.
  TILEPIPE_DEVICE const GroupScales& groups(const Task& work, int panel) const {
    static_assert(kHasFourBits);
    const auto& all = static_cast<const ParametersOf<kHasExperts, true>&>(parameters).four_bits;
    if (schedule().stages[work.stage].panels != Panels::kGateAndUp || panel > 0)
      return all.weights[parameters.stages[work.stage].maps];
    return stacking(work) == Stacking::kOutputs ? all.expert_gate : all.gate;
  }
  TILEPIPE_DEVICE bool has_four_bits(const Task& work) const {
    constexpr int kBlockValues = decode_block_k(MainLoop::k4Bit);
    return kHasFourBits && schedule().stages[work.stage].block_k == kBlockValues;
  }
  TILEPIPE_DEVICE Stacking stacking(const Task& work) const {
    return kHasExperts ? schedule().stages[work.stage].stacking : Stacking::kNone;
  }
  /// Of a task with a gate.
  TILEPIPE_DEVICE const GateOperands& gate(const Task& work) const {
    if constexpr (kHasExperts) {
      if (stacking(work) == Stacking::kOutputs) return experts().expert_gate;
    }
    return parameters.gate;
  }
  TILEPIPE_DEVICE const CUtensorMap* gate_map(const Task& work) const {
    if constexpr (kHasExperts) {
      if (stacking(work) == Stacking::kOutputs) return &experts().expert_gate_map;
    }
    return &parameters.gate_map;
  }
  /// Which of its weight's matrices a task takes for that slot.
  TILEPIPE_DEVICE int expert_in(const Task& work, int slot) const {
    return stacking(work) == Stacking::kNone ? 0 : shared.active.ids[slot];
  }
  TILEPIPE_DEVICE StepPlace place_of(const Task& work, int step) const {
    return step_place<kHasExperts>(schedule(), work, step);
  }
  static TILEPIPE_DEVICE auto box(const CUtensorMap* map, int column, int row, int matrix) {
    if constexpr (kHasExperts) {
      return ptx::StackedBox{map, column, row, matrix};
    } else {
      return ptx::Box{map, column, row};
    }
  }

  TILEPIPE_DEVICE Task task_of(int ticket) const {
    if (!kHasExperts || ticket < schedule().first_expert_ticket)
      return task(schedule(), ticket, rank);
    shared.experts_known.wait(0);
    return task(schedule(), ptx::uniform(shared.active.count), ticket, rank);
  }

  /// Calls `run(assignment)` for each task of the cluster, in order. Call it from a whole warp.
  TILEPIPE_DEVICE void for_each_task(auto run) const {
#pragma unroll 1
    for (Cursor<kQueueSlots> slot;; slot = slot + 1) {
      slot.wait(shared.ticket_posted);
      const std::uint64_t message = shared.tickets[slot.place];
      const int ticket = ptx::uniform(static_cast<int>(message));
      if (ticket == kNoTicket) return;
      run(Assignment{task_of(ticket), ticket, static_cast<std::uint32_t>(message >> 32), slot});
    }
  }
  TILEPIPE_DEVICE void release(const Assignment& assignment) const {
    __syncwarp();
    shared.ticket_read[assignment.slot.place].arrive_in(0, lane == 0);
  }

  /// Where the tracer wants the ticket's times, or null.
  TILEPIPE_DEVICE TaskRecord* record(int ticket) const {
    TaskRecord* records = parameters.probe.records;
    return records == nullptr ? nullptr : records + ticket * schedule().cluster_size + rank;
  }
};

TILEPIPE_DEVICE void mark(TaskRecord* record, std::uint64_t TaskRecord::*time) {
  if (record != nullptr) record->*time = now_ns();
}

}  // namespace tilepipe::kernels::decode
