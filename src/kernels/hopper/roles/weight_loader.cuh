// The role that streams weights. It never waits for a tile, only for room in the ring.
#pragma once

#include "kernels/hopper/reductions/addends.cuh"
#include "kernels/hopper/reductions/split_k.cuh"

namespace tilepipe::kernels::hopper {

/// Calls `action(boxes)` with the task's layout of weights settled, so that no loop branches on it.
/// `boxes(k, use)` calls `use(offset, box)` for each box of K block `k`.
template <typename Kernel>
TILEPIPE_DEVICE void with_weight_boxes(const Kernel& kernel, const Tile& tile, auto action) {
  constexpr int kRowBytes = Kernel::kConfig.weight_row_bytes;
  constexpr int kStep = kRowBytes / traits(Kernel::Format::kLoop).storage_bytes();
  const WeightSource source = kernel.operation.weight_source(tile);
  const CUtensorMap* weight = source.map;
  const CUtensorMap* gate = source.gate_map;
  const auto box = [&](const CUtensorMap* map, int inner, int outer) {
    return kernel.operation.weight_box(tile, map, inner, outer);
  };
  const int first = tile.first_column();
  const int columns = tile.stage.tile_columns.value;
  const int up_offset = tile.is_gated ? columns * kRowBytes : 0;
  if (source.layout == WeightLayout::kPlain) {
    action([&](int k, auto use) { use(0, box(weight, k * kStep, first)); });
  } else if (source.layout == WeightLayout::kGateThenUp || Kernel::kConfig.is_quantized) {
    action([&](int k, auto use) {
      use(0, box(gate, k * kStep, first));
      use(up_offset, box(weight, k * kStep, first));
    });
  } else if (Kernel::kConfig.swapping == Swapping::kOptional &&
             source.layout == WeightLayout::kInterleaved) {
    action([&](int k, auto use) { use(0, ptx::InterleavedBox{weight, k * kBlockK, first / 8}); });
  } else {
    action([&](int k, auto use) {
#pragma unroll 1
      for (int row = 0; row < columns; row += kBlockK) {
        if (up_offset != 0) use(row * kBlockRowBytes, box(gate, first + row, k * kBlockK));
        use(up_offset + row * kBlockRowBytes, box(weight, first + row, k * kBlockK));
      }
    });
  }
}

/// Starts DRAM on the first tasks' weights before any ticket is drawn. The block takes its own
/// number as the ticket: whoever draws that one finds its weights in L2.
template <typename Kernel>
TILEPIPE_DEVICE void prefetch_first_weights(const Kernel& kernel) {
  constexpr int kPrefetchBytes = Kernel::Operation::kPrefetchKib * 1024;
  const Task work = kernel.operation.guess_first_task(kernel.block);
  const Tile tile(kernel.block, work);
  const StagePlan& plan = tile.stage.plan;
  const std::uint64_t policy = ptx::cache_policy(plan.stream_weights);
  // Later token tiles read the same weights as the first.
  if (!work.has_tile || work.row_tile > 0 || !ptx::elect_one()) return;
  with_weight_boxes(kernel, tile, [&](auto boxes) {
#pragma unroll 1
    for (int k = work.k_begin, bytes = 0; k < work.k_end && bytes < kPrefetchBytes;
         ++k, bytes += plan.tile_width * Kernel::kConfig.weight_row_bytes) {
      boxes(k, [&](int, const auto& box) { ptx::prefetch_box(box, policy); });
    }
  });
}

/// The input loader fills these slots.
template <Reduction Part>
TILEPIPE_DEVICE void leave_slots(const Tile& tile, RingWriter<kWeightSide>& ring) {
#pragma unroll 1
  for (int left = Part::slots(tile); left > 0; --left)
    ring.fill(Part::slot_bytes(tile), 0, NoLoads{});
}

/// One warp plays it.
template <typename Kernel>
TILEPIPE_DEVICE void run_weight_loader(const Kernel& kernel) {
  const Block& block = kernel.block;
  TaskQueue queue(block);
  RingWriter<kWeightSide> ring(block);
  for (;;) {
    const Assignment next = queue.take_as_warp();
    if (next.ticket == kNoTicket) break;
    const Task& work = next.task;
    if (work.kind != StageKind::kGemm) {
      // There are weights to fetch during a row pass. After the GEMMs, the math warps set the pace.
      block.ask_for_ticket(work.kind == StageKind::kRowPass);
      continue;
    }
    const Tile tile(block, work);
    const StageSchedule& stage = tile.stage;
    const Operand weights{
        block.weight_offset(),
        work.needs_weights ? stage.plan.tile_width * block.config.weight_row_bytes : 0,
        work.weight_sharers, ptx::cache_policy(stage.plan.stream_weights)};

    int ask_from = work.k_end - Kernel::Operation::kSlotsAhead * stage.plan.slot_depth;
    const auto ask_in_time = [&](int k) {
      block.ask_for_ticket(k >= ask_from);
      if (k >= ask_from) ask_from = work.k_end;
    };
    const std::uint32_t first_slot = ring.next_slot();
    bool is_waiting = !block.config.is_ragged && stage.plan.waiting_window_kib != 0 &&
                      (first_slot == 0 || block.schedule().row_tiles == 1);
    const auto gather =
        kernel.operation.template gatherer<kWeightSide>(tile, kernel.format.token_scales(0));
    kernel.format.prefetch_scales(tile);
    const auto load_scales = kernel.format.weight_scale_loads(tile);
    const auto side_loads = [&](std::uint32_t slot, ptx::Barrier& filled, int k, int blocks) {
      gather(slot, filled, k, blocks);
      load_scales(slot, filled, k, blocks);
    };
    with_weight_boxes(kernel, tile, [&](auto boxes) {
    // A slot at a time while it waits, so that the usual loop pays nothing for this.
#pragma unroll 1
      for (int k = work.k_begin; k < work.k_end;) {
        ptx::Barrier& input = block.shared.slot_filled[kInputSide][first_slot % kRingSlots];
        if (is_waiting) is_waiting = !__any_sync(~0U, input.has_passed(first_slot / kRingSlots));
        ring.set_window(1024 *
                        (is_waiting ? stage.plan.waiting_window_kib : stage.plan.window_kib));
        const int end = is_waiting ? smaller(k + stage.plan.slot_depth, work.k_end) : work.k_end;
        ring.stream(tile, k, end, weights, boxes, ask_in_time, side_loads);
        k = end;
      }
    });

    leave_slots<SplitK>(tile, ring);
    leave_slots<Addends>(tile, ring);
  }
  if (block.schedule().cluster_size > 1) ring.drain();
}

}  // namespace tilepipe::kernels::hopper
