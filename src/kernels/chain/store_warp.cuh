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
    const StageSchedule& stage = block.stage(work);
    const StageMaps& maps = block.maps[work.stage];
    const int flag = published_flag(block.schedule(), work);

    // The math warps store split sums themselves, and hand over one empty chunk.
    const int chunks = work.is_finisher ? output_chunks(stage) : 1;
    for (int chunk = 0; chunk < chunks; ++chunk, ++chunk_count) {
      const std::uint32_t buffer = chunk_count % kChunkBuffers;
      const bool is_whole = (chunk + 1) * kChunkColumns <= stage.tile_columns;
      const ptx::Box box{is_whole ? &maps.output : &maps.output_tail,
                         work.column_tile * stage.tile_columns + chunk * kChunkColumns,
                         work.row_tile * kTileRows};
      if (work.is_finisher) ptx::prefetch_map(*box.map);
      shared.chunk_filled[buffer].wait(chunk_count / kChunkBuffers);
      if (work.is_finisher) {
        ptx::store_box(box, ptx::shared_address(shared.chunks[buffer]));
        ptx::wait_until_stores_have_read();
      }
      shared.chunk_released[buffer].arrive();
    }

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
