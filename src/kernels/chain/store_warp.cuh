// The role that sends finished chunks to global memory and publishes tiles, so that the math warps
// never wait on a store or a fence.
#pragma once

#include "kernels/chain/ring.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

/// Starts one store to each of the stage's outlets that takes the chunk.
__device__ __forceinline__ void store_to_outlets(const Block& block, const Task& work,
                                                 int warpgroup, int chunk, std::uint32_t source) {
  const LinkParameters& links = *block.links;
  const LinkedStage& stage = links.stages[work.stage];
#pragma unroll 1
  for (int index = stage.first_outlet; index < stage.end_outlet; ++index) {
    ptx::Box box = block.chunk_box(links.outlet_maps[index], work, warpgroup, chunk);
    box.inner -= links.outlets[index].first_block * kLinkColumns;
    if (box.inner >= 0 && box.inner < links.outlets[index].block_count * kLinkColumns)
      ptx::store_box(box, source);
  }
}

/// One system fence serves all of the tile's flags: it costs microseconds over a link.
__device__ __forceinline__ void publish_to_outlets(const Block& block, const Task& work) {
  const LinkParameters& links = *block.links;
  const LinkedStage& stage = links.stages[work.stage];
  if (!stage.has_outlet_flags) return;
  const std::uint32_t epoch = __ldcg(&links.header->epoch);
  ptx::wait_until_stores_are_done();
  ptx::fence_global_for_tma();
  fence_before_marks<Scope::kSystem>();
#pragma unroll 1
  for (int index = stage.first_outlet; index < stage.end_outlet; ++index) {
    const LinkedOutlet& outlet = links.outlets[index];
    const FlagRange blocks =
        outlet_blocks(block.schedule(), work, outlet.first_block, outlet.block_count);
    if (outlet.flags.first == nullptr) continue;
#pragma unroll 1
    for (int flag = blocks.begin; flag < blocks.end; ++flag) {
      mark<Scope::kSystem>(outlet.flags.row(work.row_tile)[flag], epoch);
    }
  }
}

/// The rows after the task's belong to another expert, so a chunk that it does not fill goes in
/// parts.
__device__ __forceinline__ void store_expert_rows(const Block& block, const Task& work,
                                                  int warpgroup, int chunk, std::uint32_t source) {
  const StageMaps& maps = block.maps[work.stage];
  const Chunks& chunks = block.operands(work).chunks;
  const int rows = round_up(work.rows, kExpertRowStep) -
                   (block.is_swapped() ? chunk * chunks.step : warpgroup * kWarpgroupRows);
  const int row_bytes = block.is_swapped() ? chunks.row_bytes : kBlockRowBytes;
  if (rows * row_bytes >= chunks.bytes) {
    return ptx::store_box(block.chunk_box(maps.output, work, warpgroup, chunk), source);
  }
  const ptx::Box first = block.chunk_box(maps.output_tail, work, warpgroup, chunk);
#pragma unroll 1
  for (int row = 0; row < rows; row += kExpertRowStep) {
    ptx::store_box({first.map, first.inner, first.outer + row}, source + row * row_bytes);
  }
}

/// One thread plays it.
__device__ __forceinline__ void run_store_warp(const Block& block) {
  SharedStorage& shared = block.shared;
  Mailbox mailbox(block);
  std::uint32_t chunk_count = 0;
  for (Assignment next = mailbox.take(); next.ticket != kNoTicket; next = mailbox.take()) {
    const Task& work = next.task;
    if (!work.has_tile || block.combines(work) || block.normalizes(work)) continue;
    const Chunks& chunks = block.operands(work).chunks;
    const CUtensorMap& whole_map = block.output_map(work);
    // Only a chain's tiles end in a narrower chunk.
    const CUtensorMap& tail_map =
        block.form == Form::kChain ? block.maps[work.stage].output_tail : whole_map;
    const bool has_outlets =
        block.links != nullptr && work.is_finisher &&
        block.links->stages[work.stage].first_outlet < block.links->stages[work.stage].end_outlet;
    const bool has_own_output = work.is_finisher && !has_outlets;
    const int flag = published_flag(block.schedule(), work);

    // The math warps store split sums themselves, and hand over one empty chunk.
    const int count = work.is_finisher ? chunks.count : 1;
    if (has_own_output && chunks.whole_count > 0) ptx::prefetch_map(whole_map);
    if (has_own_output && chunks.whole_count < count) ptx::prefetch_map(tail_map);
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < block.warpgroups(work); ++warpgroup) {
#pragma unroll 1
      for (int chunk = 0; chunk < count; ++chunk) {
        const std::uint32_t buffer = chunk_count % block.chunk_buffers();
        const CUtensorMap& map = chunk < chunks.whole_count ? whole_map : tail_map;
        shared.chunk_filled[buffer].wait(chunk_count / block.chunk_buffers());
        if (work.is_finisher) {
          const std::uint32_t source = ptx::shared_address(shared.chunks[buffer]);
          if (has_outlets) {
            store_to_outlets(block, work, warpgroup, chunk, source);
          } else if (block.form == Form::kExperts) {
            store_expert_rows(block, work, warpgroup, chunk, source);
          } else {
            ptx::store_box(block.chunk_box(map, work, warpgroup, chunk), source);
          }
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
    const bool is_dropped =
        block.instrumented && next.ticket == block.parameters.probe.dropped_ticket;
    if (has_outlets && !is_dropped) {
      publish_to_outlets(block, work);
    } else if (flag >= 0 && !is_dropped) {
      ptx::wait_until_stores_are_done();
      ptx::fence_global_for_tma();
      publish(block.parameters.signals.flags[flag], next.epoch);
    }
    block.mark(next.ticket, &TaskRecord::published_ns);
  }
}

}  // namespace tilepipe::kernels
