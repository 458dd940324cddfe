// The ring through which operands, partials and addends reach the math warps.
//
// Slots differ in size, so a stage with another tile shape follows without draining the ring. No
// layout is exchanged: both loaders and the math warps, in all blocks of a cluster, ask for the
// same sizes in the same order.
//
// A lone warp pays about 30 cycles for each branch, and a slot may last only 300. So whole warps
// run these loops on uniform values, and whatever can be decided per task is.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/tile.cuh"

namespace tilepipe::kernels::hopper {

struct Slot {
  std::uint32_t number;
  std::uint32_t offset;
};

struct RingCursor {
  std::uint32_t number = 0;
  std::uint32_t offset = 0;

  /// A slot never wraps: one that does not fit starts over at the ring's beginning.
  TILEPIPE_DEVICE Slot advance(std::uint32_t bytes) {
    if (offset + bytes > kRingBytes) offset = 0;
    const Slot slot{number++, offset};
    offset += bytes;
    return slot;
  }
};

using SlotBarriers = ptx::Barrier[kRingSlots];

/// Numbers below zero count as over.
TILEPIPE_DEVICE void wait_for_slot(SlotBarriers& barriers, std::uint32_t number) {
  barriers[number % kRingSlots].wait(number / kRingSlots);
}

/// One operand's part of a K block.
struct Operand {
  int offset;
  int bytes;    ///< That land in this block, whoever loads them. Zero if it needs none.
  int sharers;  ///< As in Task.
  std::uint64_t policy;
};

/// Loads that all lanes start for a slot beside its boxes, such as scales: `loads(slot, filled, k,
/// blocks)` covers `blocks` K blocks from `k` on, and must hold the barrier until they are there.
template <typename T>
concept SideLoads = requires(const T loads, std::uint32_t slot, ptx::Barrier& filled, int k) {
  loads(slot, filled, k, k);
};

struct NoLoads {
  TILEPIPE_DEVICE void operator()(const auto&... /*arguments*/) const {}
};

/// A loader's side of the ring.
template <Loader kSide>
class RingWriter {
 public:
  TILEPIPE_DEVICE explicit RingWriter(const Block& block) : block_(block) {}

  /// Bounds how much of the ring this side may have requested but not yet received.
  TILEPIPE_DEVICE void set_window(std::uint32_t bytes) {
    reach_ = block_.lane < kRingSlots ? kRingBytes : bytes;
  }

  /// Takes one slot, to which `load(target, barrier)` brings `expected_bytes` unless that is zero.
  /// All lanes run `prepare(target, barrier)` first.
  template <typename Load, typename Prepare = NoLoads>
  TILEPIPE_DEVICE void fill(std::uint32_t bytes, std::uint32_t expected_bytes, Load load,
                            Prepare prepare = {}) {
    const Slot slot = acquire(bytes);
    const std::uint32_t target = ptx::shared_address(block_.shared.ring) + slot.offset;
    ptx::Barrier& filled = block_.shared.slot_filled[kSide][slot.number % kRingSlots];
    prepare(target, filled);
    if (ptx::elect_one()) {
      filled.arrive_expecting(expected_bytes);
      if (expected_bytes != 0) load(target, filled);
    }
    __syncwarp();
  }

  /// Fills the slots of K blocks [k_begin, k_end). `boxes(k, use)` must call `use(offset, box)` for
  /// each box of a block. Blocks that share the operand take turns at loading for all.
  /// `before_slot(k)` runs ahead of each wait for room.
  template <typename Boxes, typename BeforeSlot>
  TILEPIPE_DEVICE void stream(const Tile& tile, int k_begin, int k_end, Operand operand,
                              Boxes boxes, BeforeSlot before_slot, SideLoads auto side_loads) {
    const int depth = tile.stage.plan.slot_depth;
    const int block_bytes = tile.operands.block_bytes;
    // If the operand is shared. A bound of two makes it a constant.
    const int turns = min(max(operand.sharers + 1, 2), kMaxClusterSize);
    const int turn = block_.rank & operand.sharers;
    const std::uint16_t receivers = (2 << operand.sharers) - 1;
    const auto stream_as = [&](auto shared) {
      constexpr bool kShared = shared.value;
#pragma unroll 1
      for (int k = k_begin; k < k_end; k += depth) {
        before_slot(k);
        const int blocks = smaller(k_end - k, depth);
        fill(
            depth * block_bytes, blocks * operand.bytes,
            [&](std::uint32_t slot, ptx::Barrier& filled) {
#pragma unroll 1
              for (int i = kShared ? (k ^ turn) & (turns - 1) : 0; i < blocks;
                   i += kShared ? turns : 1) {
                boxes(k + i, [&](int offset, const auto& box) {
                  ptx::load_box<kShared>(slot + i * block_bytes + operand.offset + offset, box,
                                         filled, operand.policy, receivers);
                });
              }
            },
            [&](std::uint32_t slot, ptx::Barrier& filled) { side_loads(slot, filled, k, blocks); });
      }
    };
    if (operand.sharers != 0) {
      stream_as(std::true_type{});
    } else {
      stream_as(std::false_type{});
    }
  }

  TILEPIPE_DEVICE std::uint32_t next_slot() const {
    return cursor_.number;
  }

  /// After this no other block of the cluster has an arrival left to make here.
  TILEPIPE_DEVICE void drain() {
#pragma unroll 1
    for (int age = kRingSlots; age > 0; --age)
      wait_for_slot(block_.shared.slot_released, cursor_.number - age);
  }

 private:
  /// Waits until the next `bytes` are free in every block of the cluster.
  TILEPIPE_DEVICE Slot acquire(std::uint32_t bytes) {
    const Slot slot = cursor_.advance(bytes);
    if (slot.offset == 0) lap_start_ += kRingBytes;
    const std::uint32_t start = lap_start_ + slot.offset;
    // Slots are released in order, so it is enough to wait for the newest one out of reach.
    const std::uint32_t in_reach = __ballot_sync(~0U, start + bytes - slot_start_ <= reach_);
    const auto newest_beyond = [&](std::uint32_t lanes) {
      return slot.number - smaller(__popc(lanes) + 1, kRingSlots);
    };
    if (block_.lane % kRingSlots == slot.number % kRingSlots) slot_start_ = start;
    if constexpr (kSide == kWeightSide) {
      wait_for_slot(block_.shared.slot_filled[kSide], newest_beyond(in_reach >> kRingSlots));
    }
    wait_for_slot(block_.shared.slot_released, newest_beyond(in_reach & ((1U << kRingSlots) - 1)));
    return slot;
  }

  const Block& block_;
  RingCursor cursor_;
  std::uint32_t lap_start_ = 0;
  /// Each lane remembers where the latest slot on one barrier starts, along the unrolled ring. The
  /// lower lanes test it against the ring's size, and the upper ones against the window.
  std::uint32_t slot_start_ = kRingBytes;
  std::uint32_t reach_ = kRingBytes;
};

/// A math warp's side of the ring.
class RingReader {
 public:
  TILEPIPE_DEVICE explicit RingReader(const Block& block)
      : shared_(block.shared),
        lane_(block.lane),
        is_releaser_(block.lane < block.schedule().cluster_size) {}

  /// With `taken`, these two mean the slot that was taken last.
  TILEPIPE_DEVICE bool is_next_filled(int taken = 0) const {
    const std::uint32_t number = cursor_.number - taken;
    return __all_sync(~0U, shared_.slot_filled[lane_ % kLoaders][number % kRingSlots].has_passed(
                               number / kRingSlots));
  }

  TILEPIPE_DEVICE void wait_for_next(int taken = 0) const {
    wait_for_slot(shared_.slot_filled[kInputSide], cursor_.number - taken);
    wait_for_slot(shared_.slot_filled[kWeightSide], cursor_.number - taken);
  }

  /// Moves on to the next slot, which must be filled, and returns its offset in the ring.
  TILEPIPE_DEVICE std::uint32_t take(std::uint32_t bytes) { return cursor_.advance(bytes).offset; }

  /// The same ahead of the wait, and with no branch. If it is not due, `otherwise` is returned.
  TILEPIPE_DEVICE std::uint32_t take_early(std::uint32_t bytes, bool is_due,
                                           std::uint32_t otherwise) {
    RingCursor moved = cursor_;
    const std::uint32_t offset = moved.advance(bytes).offset;
    cursor_ = {is_due ? moved.number : cursor_.number, is_due ? moved.offset : cursor_.offset};
    return is_due ? offset : otherwise;
  }

  /// Forgets the slots that a warm-up took.
  TILEPIPE_DEVICE void start_over() { cursor_ = {}; }

  /// Gives back the slot taken last, or the one `age` before it. Any block may load into all,
  /// so all are told.
  TILEPIPE_DEVICE void release(int age = 0, bool is_due = true) const {
    if (is_releaser_ && is_due) {
      shared_.slot_released[(cursor_.number - 1 - age) % kRingSlots].arrive_in(lane_);
    }
    __syncwarp();
  }

  /// For a slot that plain loads have read: its refill must not overtake them.
  TILEPIPE_DEVICE void release_after_reading(bool is_due) const {
    ptx::fence_shared_for_tma();
    __syncwarp();
    release(/*age=*/0, is_due);
  }

  /// Keeps the ring moving for a warp that has no use for these slots.
  TILEPIPE_DEVICE void pass_over(int slots, std::uint32_t bytes) {
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot) {
      wait_for_next();
      take(bytes);
      release();
    }
  }

 private:
  SharedStorage& shared_;
  int lane_;
  bool is_releaser_;
  RingCursor cursor_;
};

}  // namespace tilepipe::kernels::hopper
