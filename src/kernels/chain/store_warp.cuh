// The role that sends finished chunks to global memory and publishes tiles, so that the math warps
// never wait on a store or a fence.
#pragma once

#include "kernels/chain/ring.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

/// One thread plays it.
__device__ __forceinline__ void run_store_warp(const Block& block) {
  SharedStorage& shared = block.shared;
  Mailbox mailbox(shared);
  std::uint32_t chunk_count = 0;
  for (Assignment next = mailbox.take(); next.ticket != kNoTicket; next = mailbox.take()) {
    const Task& work = next.task;
    if (!work.has_tile) continue;
    const Chunks& chunks = block.operands(work).chunks;
    const StageMaps& maps = block.maps[work.stage];
    const int flag = published_flag(block.schedule(), work);

    // The math warps store split sums themselves, and hand over one empty chunk.
    const int count = work.is_finisher ? chunks.count : 1;
    if (work.is_finisher && chunks.whole_count > 0) ptx::prefetch_map(maps.output);
    if (work.is_finisher && chunks.whole_count < count) ptx::prefetch_map(maps.output_tail);
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < block.warpgroups(work); ++warpgroup) {
#pragma unroll 1
      for (int chunk = 0; chunk < count; ++chunk) {
        const std::uint32_t buffer = chunk_count % kChunkBuffers;
        const CUtensorMap& map = chunk < chunks.whole_count ? maps.output : maps.output_tail;
        shared.chunk_filled[buffer].wait(chunk_count / kChunkBuffers);
        if (work.is_finisher) {
          ptx::store_box(block.chunk_box(map, work, warpgroup, chunk),
                         ptx::shared_address(shared.chunks[buffer]));
          ptx::wait_until_stores_have_read<1>();
          ptx::set_count(shared.chunks_released, chunk_count);
        }
        ++chunk_count;
      }
    }
    ptx::wait_until_stores_have_read<0>();
    ptx::set_count(shared.chunks_released, chunk_count);

    // Published before this role looks at another task, which might wait for this one.
    if (flag >= 0 &&
        !(block.instrumented && next.ticket == block.parameters.probe.dropped_ticket)) {
      ptx::wait_until_stores_are_done();
      ptx::fence_global_for_tma();
      publish(block.parameters.signals.flags[flag], next.epoch);
    }
    block.mark(next.ticket, &TaskRecord::published_ns);
  }
}

}  // namespace tilepipe::kernels
