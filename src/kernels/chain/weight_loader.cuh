// The role that streams weights. It never waits for a tile, only for room in the ring.
#pragma once

#include "kernels/chain/ring.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

/// The boxes that make up one task's weights.
class WeightBoxes {
 public:
  __device__ __forceinline__ WeightBoxes(const Block& block, const Task& work)
      : gate_map_(&block.gate_map),
        weight_map_(&block.maps[work.stage].weight),
        count_(block.operands(work).weight_boxes),
        gate_count_(block.operands(work).gated ? count_ / 2 : 0),
        rows_(block.operands(work).weight_box_rows),
        first_row_(work.column_tile * block.stage(work).tile_columns),
        transposed_(block.operands(work).transposed),
        shared_(work.pairing == Pairing::kSharedWeights),
        is_needed_(shared_ || work.has_tile),
        first_own_(!is_needed_ ? count_
                   : shared_   ? block.rank
                               : 0),
        policy_(ptx::cache_policy(block.stage(work).plan.stream_weights)) {}

  /// The bytes of one K block that land in this block, whoever loads them.
  [[nodiscard]] __device__ __forceinline__ int bytes() const {
    return is_needed_ ? count_ * rows_ * kBlockRowBytes : 0;
  }

  __device__ __forceinline__ void load(int k_block, std::uint32_t target,
                                       ptx::Barrier& filled) const {
    for_own_boxes(k_block, [&](int index, const ptx::Box& box) {
      const std::uint32_t place = target + index * rows_ * kBlockRowBytes;
      if (shared_) {
        ptx::load_box_for_pair(place, box, filled, policy_);
      } else {
        ptx::load_box(place, box, filled, policy_);
      }
    });
  }

  __device__ __forceinline__ void prefetch(int k_block) const {
    for_own_boxes(k_block, [&](int, const ptx::Box& box) { ptx::prefetch_box(box, policy_); });
  }

 private:
  template <typename Action>
  __device__ __forceinline__ void for_own_boxes(int k_block, Action action) const {
    const int k = k_block * kBlockK;
#pragma unroll 1
    for (int index = first_own_; index < count_; index += shared_ ? 2 : 1) {
      const bool is_gate = index < gate_count_;
      const int row = first_row_ + (is_gate ? index : index - gate_count_) * rows_;
      action(index, ptx::Box{is_gate ? gate_map_ : weight_map_, transposed_ ? row : k,
                             transposed_ ? k : row});
    }
  }

  const CUtensorMap* gate_map_;
  const CUtensorMap* weight_map_;
  int count_;
  int gate_count_;
  int rows_;
  int first_row_;
  bool transposed_;
  bool shared_;
  bool is_needed_;
  int first_own_;
  std::uint64_t policy_;
};

/// Starts DRAM on the first tasks' weights before any ticket is drawn. The block takes its own
/// number as the ticket: whoever draws that one finds its weights in L2.
__device__ __forceinline__ void prefetch_first_weights(const Block& block) {
  constexpr int kPrefetchBytes = 48 * 1024;
  const int ticket = static_cast<int>(blockIdx.x) >> (block.is_paired() ? 1 : 0);
  const Task work = task(block.schedule(), ticket, block.rank);
  if (work.row_tile >= block.schedule().cluster_size) return;  // Others ask for the same weights.
  const WeightBoxes boxes(block, work);
  const int row_bytes = block.stage(work).plan.tile_width * kBlockRowBytes;
  for (int k = work.k_begin, bytes = 0; k < work.k_end && bytes < kPrefetchBytes;
       ++k, bytes += row_bytes) {
    boxes.prefetch(k);
  }
}

/// One thread plays it.
__device__ __forceinline__ void run_weight_loader(const Block& block) {
  // The next ticket is asked for this many slots before a task's last, to hide the draw.
  constexpr int kSlotsAhead = 2;
  SharedStorage& shared = block.shared;
  Mailbox mailbox(shared);
  RingWriter ring(shared, 0);
  for (Assignment next = mailbox.take(); next.ticket != kNoTicket; next = mailbox.take()) {
    const Task& work = next.task;
    const StageSchedule& stage = block.stage(work);
    const WeightBoxes boxes(block, work);
    const int depth = stage.plan.slot_depth;
    const int ahead = stage.plan.prefetch_blocks;
    const int block_bytes = block.operands(work).block_bytes;
    const int token_bytes = block.parameters.token_rows * kBlockRowBytes;

    bool has_asked = false;
    for (int k = work.k_begin; k < work.k_end; k += depth) {
      if (!has_asked && work.k_end - k <= kSlotsAhead * depth) {
        shared.ticket_wanted.arrive_in(0);
        has_asked = true;
      }
      const int blocks = smaller(work.k_end - k, depth);
      const Slot slot = ring.acquire(blocks * block_bytes, blocks * boxes.bytes());
#pragma unroll 1
      for (int i = 0; i < blocks; ++i) {
        boxes.load(k + i, slot.address(shared) + i * block_bytes + token_bytes,
                   slot.filled(shared));
        if (ahead > 0 && k + i + ahead < work.k_end) boxes.prefetch(k + i + ahead);
      }
    }

    // The input loader fills these.
    const int partial_slots = work.is_finisher ? work.split * partial_slots_per_piece(stage) : 0;
    for (int i = 0; i < partial_slots; ++i) ring.acquire(partial_slot_bytes(block), 0);
    const int residual_slots = block.adds_residual(work) ? output_chunks(stage) : 0;
    for (int i = 0; i < residual_slots; ++i) ring.acquire(residual_slot_bytes(block), 0);
  }
  if (block.is_paired()) ring.drain();
}

}  // namespace tilepipe::kernels
