// The ring through which operands, split sums and the residual reach the math warps.
//
// Slots differ in size, so a stage with another tile shape follows without draining the ring. No
// layout is exchanged: both loaders and the math warps, in both blocks of a cluster, ask for the
// same sizes in the same order.
#pragma once

#include <cstdint>

#include "kernels/chain/block.cuh"

namespace tilepipe::kernels {

struct Slot {
  std::uint32_t number;
  std::uint32_t offset;

  [[nodiscard]] __device__ __forceinline__ std::uint32_t index() const {
    return number % kRingSlots;
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t phase() const {
    return number / kRingSlots;
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t address(SharedStorage& shared) const {
    return ptx::shared_address(shared.ring) + offset;
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Barrier& filled(SharedStorage& shared) const {
    return shared.slot_filled[index()];
  }
};

struct RingCursor {
  std::uint32_t number = 0;
  std::uint32_t offset = 0;

  /// A slot never wraps: one that does not fit starts over at the ring's beginning.
  __device__ __forceinline__ Slot advance(std::uint32_t bytes) {
    if (offset + bytes > kRingBytes) offset = 0;
    const Slot slot{number++, offset};
    offset += bytes;
    return slot;
  }
};

/// A loader's side of the ring. One thread uses it.
class RingWriter {
 public:
  __device__ __forceinline__ RingWriter(SharedStorage& shared, int loader)
      : shared_(shared), starts_(shared.slot_starts[loader]) {}

  /// Waits until the next `bytes` are free in every block of the cluster, and announces that this
  /// loader's side will bring `expected_bytes` of them.
  __device__ __forceinline__ Slot acquire(std::uint32_t bytes, std::uint32_t expected_bytes) {
    const Slot slot = cursor_.advance(bytes);
    if (slot.offset == 0) lap_start_ += kRingBytes;
    const std::uint32_t start = lap_start_ + slot.offset;
    while (oldest_ != slot.number && (slot.number - oldest_ == kRingSlots ||
                                      start + bytes - starts_[oldest_ % kRingSlots] > kRingBytes)) {
      wait_for_oldest();
    }
    starts_[slot.index()] = start;
    slot.filled(shared_).arrive_expecting(expected_bytes);
    return slot;
  }

  /// After this the other block of the cluster has no arrival left to make here.
  __device__ __forceinline__ void drain() {
    while (oldest_ != cursor_.number) wait_for_oldest();
  }

 private:
  __device__ __forceinline__ void wait_for_oldest() {
    shared_.slot_released[oldest_ % kRingSlots].wait(oldest_ / kRingSlots);
    ++oldest_;
  }

  SharedStorage& shared_;
  std::uint32_t* starts_;  ///< Of the slots in use, counted along the unrolled ring.
  RingCursor cursor_;
  std::uint32_t lap_start_ = 0;
  std::uint32_t oldest_ = 0;
};

/// A math warp is done with the slot. Either block may load into both, so both are told.
__device__ __forceinline__ void release(const Block& block, std::uint32_t slot_number) {
  if (block.lane < block.schedule().cluster_size) {
    block.shared.slot_released[slot_number % kRingSlots].arrive_in(block.lane);
  }
  __syncwarp();
}

/// A slot of split sums holds one chunk of columns.
__device__ __forceinline__ int partial_slot_bytes(const Block& block) {
  return block.schedule().partial_rows * kChunkColumns * static_cast<int>(sizeof(float));
}

__device__ __forceinline__ int partial_slots_per_piece(const StageSchedule& stage) {
  return ceil_div(stage.plan.tile_width, kChunkColumns);
}

__device__ __forceinline__ int residual_slot_bytes(const Block& block) {
  return block.parameters.token_rows * kBlockRowBytes;
}

__device__ __forceinline__ int output_chunks(const StageSchedule& stage) {
  return ceil_div(stage.tile_columns, kChunkColumns);
}

}  // namespace tilepipe::kernels
