// The role of the eight warps that multiply.
#pragma once

#include "kernels/common/probe.cuh"
#include "kernels/hopper/bias.cuh"
#include "kernels/hopper/epilogue.cuh"
#include "kernels/hopper/reductions/split_k.cuh"

namespace tilepipe::kernels::hopper {

/// Puts the task's product in the first `product_width / 2` accumulators.
template <typename Kernel>
TILEPIPE_DEVICE void multiply(const Kernel& kernel, const WarpTile& tile, std::uint32_t task_number,
                              RingReader& ring, ptx::Accumulators& acc) {
  const int blocks = tile.work.k_end - tile.work.k_begin;
  const int depth = tile.stage.plan.slot_depth;
  const int first_row = tile.warp / 4 * kWarpgroupRows;
  if (!tile.has_part) {
    ring.pass_over(ceil_div(blocks, depth), depth * tile.operands.block_bytes);
    return;
  }

  const std::uint32_t tokens = ptx::shared_address(tile.block.shared.ring);
  const std::uint32_t weights = tokens + tile.block.weight_offset();
  // The second warpgroup stops short of the last slots until the first is through them.
  const int late_blocks =
      ((blocks - 1) & (depth - 1)) + 1 + (tile.stage.plan.stagger_slots - 1) * depth;
  const bool pauses =
      Kernel::Format::kStaggers && first_row > 0 && late_blocks > 0 && late_blocks < blocks;
  Product product{
      pauses ? blocks - late_blocks : blocks,
      depth,
      tile.operands.block_bytes,
      ptx::operand_place((tile.is_swapped ? weights : tokens) + first_row * kBlockRowBytes),
      ptx::operand_place(tile.is_swapped ? tokens : weights),
      0,
      kernel.operation.weight_source(tile).layout == WeightLayout::kTransposed};
#pragma unroll 1
  for (;;) {
    kernel.format.template multiply<Kernel::kConfig>(tile, product, ring, acc);
    if (!pauses || product.keep != 0) break;
    ptx::wait_for_count(tile.block.shared.leader_products, task_number);
    product.blocks = late_blocks;
    product.keep = 1;
  }
  if (tile.warp == 0) ptx::set_count(tile.block.shared.leader_products, task_number);
}

/// With few tokens each epilogue runs once, and spends over a microsecond on fetching its code past
/// the weights. A block that starts in a later stage has time to spare, so it goes through the
/// motions of finishing a tile, which brings the code to the cache that it shares with its
/// neighbours. One warpgroup does so for the first stage, and the other for the task's.
TILEPIPE_DEVICE Task warm_up_task(const Block& block, Task work, int warp) {
  if (warp < kMathWarps / 2) work.stage = 0;
  work.split = block.schedule().stages[work.stage].plan.splits > 1 ? 1 : 0;
  work.rows = kTileRows;
  work.has_tile = work.is_finisher = true;
  return work;
}

template <typename Kernel>
TILEPIPE_DEVICE void run_math_warp(const Kernel& kernel, int warp) {
  using Format = typename Kernel::Format;
  constexpr KernelConfig kConfig = Kernel::kConfig;
  const Block& block = kernel.block;
  TaskQueue queue(block);
  RingReader ring(block);
  ChunkWriter chunks(block);
  Assignment next = kernel.operation.template run_first_stages<kConfig>(
      block, queue, kernel.format.element(), warp);
  ptx::Accumulators acc = {};
  bool warms_up =
      Format::kWarmsUp && !kConfig.is_ragged && !kConfig.is_instrumented && next.task.stage > 0;
  if (warms_up) next.task = warm_up_task(block, next.task, warp);
  for (std::uint32_t task_number = 1; next.ticket != kNoTicket;) {
    if (kernel.operation.run_last_stages(block, queue, next, kernel.format.element(), warp)) return;
    const Task& work = next.task;
    const auto mark = [&](std::uint64_t TaskRecord::*time) {
      if (warp == 0 && work.has_tile) block.mark(next.ticket, time);
    };
    mark(&TaskRecord::taken_ns);

    const WarpTile tile(block, work, warp, warms_up);
    // Without registers to spare, these two are set up only when they are needed.
    constexpr bool kIsEarly = Format::kHasSpareRegisters;
    TileBias<decltype(kernel.format.element()), Format::kAccumulators> bias(
        tile, kernel.format.element());
    if (kIsEarly) bias.fetch();
    const Epilogue early_epilogue(kernel, tile, ring, chunks);
    const bool has_vectors = kIsEarly || has_bias(tile) || kernel.format.has_output_scales(tile);
    kernel.format.prefetch_output_scales(tile);
    if constexpr (!Format::kOverwrites) {
#pragma unroll
      for (int i = 0; i < Format::kAccumulators; ++i) acc[i] = 0;
    }
    if (!warms_up) {
      if (kConfig.is_instrumented) {
        ring.wait_for_next();
        mark(&TaskRecord::first_data_ns);
      }
      multiply(kernel, tile, task_number, ring, acc);
      mark(&TaskRecord::multiplied_ns);
    }

    if (work.is_finisher) SplitK::add<Format::kAccumulators, Format::kPartialFlip>(tile, ring, acc);
    mark(&TaskRecord::reduced_ns);
    spoil_if_poisoned<Format::kAccumulators>(block, acc);
    if (kConfig.is_instrumented) delay_if_probed(block.parameters.probe, work.stage, next.ticket);
    if (work.is_finisher) {
      if (has_vectors) [[unlikely]] {
        if (!kIsEarly) bias.fetch();
        kernel.format.apply_output_scales(tile, acc);
        bias.add_to(acc);
      }
      Epilogue epilogue = kIsEarly ? early_epilogue : Epilogue(kernel, tile, ring, chunks);
      epilogue.store(acc);
    } else {
      SplitK::store<Format::kAccumulators, Format::kPartialFlip>(tile, chunks, acc);
    }
    mark(&TaskRecord::stored_ns);

    if (warms_up) {
      ring.start_over();
      ptx::sync_warps<kMathWarps>();  // Nobody may still be writing to a chunk buffer.
      warms_up = false;
      next.task = kernel.operation.task(block, next.ticket);  // Keeping it would take registers.
    } else {
      ++task_number;
      next = queue.take_as_warp();
    }
  }
}

}  // namespace tilepipe::kernels::hopper
