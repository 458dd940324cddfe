// The role that sends finished chunks to global memory and publishes tiles, so that the math warps
// never wait on a store or a fence.
#pragma once

#include "kernels/hopper/tile.cuh"

namespace tilepipe::kernels::hopper {

inline constexpr int kMostLateBlocks = 16;

/// Publishes several short tiles of one stage with one fence, which takes longer than such a tile.
/// No task waits for another of its stage, so they can stay back while the next is of theirs too.
class LateFlags {
 public:
  TILEPIPE_DEVICE explicit LateFlags(const Block& block) : block_(block) {}

  TILEPIPE_DEVICE void add(const Assignment& done, int flag) {
    stage_ = done.task.stage;
    epoch_ = done.epoch;
    block_.shared.late_flags[count_++] = flag;
  }

  TILEPIPE_DEVICE void publish_before(const Assignment& next) {
    const bool goes_on = next.ticket != kNoTicket && next.task.stage == stage_;
    if (count_ == 0 || (goes_on && count_ < kMostLateFlags)) return;
    ptx::wait_until_stores_are_done();
    ptx::fence_global_for_tma();
    fence_before_marks();
#pragma unroll 1
    while (count_ > 0)
      mark(block_.parameters.signals.flags[block_.shared.late_flags[--count_]], epoch_);
  }

 private:
  const Block& block_;
  int count_ = 0;
  int stage_ = 0;
  std::uint32_t epoch_ = 0;
};

/// One thread plays it.
TILEPIPE_DEVICE void run_store_warp(const Block& block, const auto& operation) {
  SharedStorage& shared = block.shared;
  TaskQueue queue(block);
  std::uint32_t chunk_count = 0;
  bool has_had_turn = false;
  LateFlags late(block);
  for (;;) {
    const Assignment next = queue.take();
    if (block.config.is_ragged) late.publish_before(next);
    if (next.ticket == kNoTicket) return;
    const Task& work = next.task;
    if (!work.has_tile || work.kind != StageKind::kGemm) continue;
    const Tile tile(block, work);
    const int flag = published_flag(block.schedule(), work);

    // The math warps store partials themselves, and hand over one empty chunk.
    const int count = work.is_finisher ? tile.operands.chunks.count : 1;
    if (work.is_finisher) operation.prefetch_output_maps(tile);
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < tile.warpgroups(); ++warpgroup) {
#pragma unroll 1
      for (int chunk = 0; chunk < count; ++chunk) {
        const std::uint32_t buffer = chunk_count % block.chunk_buffers();
        shared.chunk_filled[buffer].wait(chunk_count / block.chunk_buffers());
        if (work.is_finisher) {
          if (!has_had_turn) has_had_turn = operation.await_turn(tile);
          operation.store_chunk(tile, warpgroup, chunk, ptx::shared_address(shared.chunks[buffer]));
          ptx::end_store_group();
          ptx::wait_until_stores_have_read<1>();
          ptx::set_count(shared.chunks_released, chunk_count);
        }
        ++chunk_count;
      }
    }
    ptx::wait_until_stores_have_read<0>();
    ptx::set_count(shared.chunks_released, chunk_count);

    // Any other is published before this role looks at another task, which might wait for it.
    if (block.config.is_ragged && work.k_end <= kMostLateBlocks && work.stage > 0 && flag >= 0) {
      if (!block.drops(next.ticket)) late.add(next, flag);
    } else if (!block.drops(next.ticket)) {
      operation.publish_tile(tile, flag, next.epoch);
    }
    block.mark(next.ticket, &TaskRecord::published_ns);
  }
}

}  // namespace tilepipe::kernels::hopper
