// The role that sends finished chunks to global memory and publishes tiles, so that the math warps
// never wait on a store or a fence.
#pragma once

#include "kernels/hopper/tile.cuh"

namespace tilepipe::kernels::hopper {

/// One thread plays it.
TILEPIPE_DEVICE void run_store_warp(const Block& block, const auto& operation) {
  SharedStorage& shared = block.shared;
  TaskQueue queue(block);
  std::uint32_t chunk_count = 0;
  for (Assignment next = queue.take(); next.ticket != kNoTicket; next = queue.take()) {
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

    // Published before this role looks at another task, which might wait for this one.
    if (!block.drops(next.ticket)) operation.publish_tile(tile, flag, next.epoch);
    block.mark(next.ticket, &TaskRecord::published_ns);
  }
}

}  // namespace tilepipe::kernels::hopper
