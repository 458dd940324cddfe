// The role that streams weights. It never waits for a tile, only for room in the ring.
#pragma once

#include "kernels/chain/gather.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/chain/scale_loaders.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

/// Calls `action(boxes)` with the task's form of weights settled, so that no loop branches on it.
/// `boxes(k, use)` calls `use(offset, box)` for each box of K block `k`.
template <Form kForm, typename Action>
__device__ __forceinline__ void with_weight_boxes(const Block& block, const Task& work,
                                                  Action action) {
  const CUtensorMap* weight = &block.weight_map(work);
  const CUtensorMap* gate = block.gate_map;
  const auto box = [&](const CUtensorMap* map, int inner, int outer) {
    if constexpr (kForm == Form::kExperts) {
      return ptx::StackedBox{map, inner, outer, work.weight};
    } else {
      return ptx::Box{map, inner, outer};
    }
  };
  const int first = block.first_column(work);
  const int columns = block.stage(work).tile_columns.value;
  const int up_offset = block.is_gated(work) ? columns * kBlockRowBytes : 0;
  const WeightForm form = block.weight_form(work);
  const int step = block_k(block.precision);
  if (form == WeightForm::kPlain) {
    action([&](int k, auto use) { use(0, box(weight, k * step, first)); });
  } else if (form == WeightForm::kGateThenUp || block.is_quantized()) {
    action([&](int k, auto use) {
      use(0, box(gate, k * step, first));
      use(up_offset, box(weight, k * step, first));
    });
  } else if (kForm == Form::kChain && form == WeightForm::kInterleaved) {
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

/// The task of the block's own number if every expert has one token tile, from the ids themselves:
/// the sort is still running. The ids may not be final either, which is harmless to a hint.
__device__ __forceinline__ Task guess_first_expert_task(const Block& block) {
  constexpr int kSlotsPerLane = 4;
  const ExpertSchedule& experts = block.experts->schedule;
  const StageSchedule& stage = block.schedule().stages[0];
  const int slots = experts.tokens * experts.top_k;
  if (slots > 32 * kSlotsPerLane || block.experts->x.data == nullptr) return {};
  std::uint32_t ids[kSlotsPerLane];  // A skipped slot's is the largest number.
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = smaller(i * 32 + block.lane, slots - 1);
    ids[i] =
        block.experts->choices.expert(slot / experts.top_k, slot % experts.top_k, experts.experts);
  }
  const int earlier_experts = block.worker() / stage.strips;
  std::uint32_t from = 0;
#pragma unroll 1
  for (int passed = 0; passed <= earlier_experts; ++passed) {
    std::uint32_t lowest = ~0U;
#pragma unroll
    for (const std::uint32_t id : ids) lowest = id >= from ? min(lowest, id) : lowest;
    from = __reduce_min_sync(~0U, lowest) + 1;
    if (from == 0) return {};
  }
  return task_in_group(block.schedule(), 0, {static_cast<int>(from) - 1, 0, 0, 1},
                       stage.column_tiles, stage.k_blocks,
                       block.worker() - earlier_experts * stage.strips.value, block.rank);
}

/// Starts DRAM on the first tasks' weights before any ticket is drawn. The block takes its own
/// number as the ticket: whoever draws that one finds its weights in L2.
template <Form kForm>
__device__ __forceinline__ void prefetch_first_weights(const Block& block) {
  // Keeps DRAM busy for about 2 us, or for the 6 us until experts are sorted and looked up.
  constexpr int kPrefetchBytes = (kForm == Form::kExperts ? 160 : 48) * 1024;
  const Task work = kForm == Form::kExperts
                        ? guess_first_expert_task(block)
                        : block.task_of(block.parameters.norm.ticket_count + block.worker());
  const StagePlan& plan = block.stage(work).plan;
  const std::uint64_t policy = ptx::cache_policy(plan.stream_weights);
  // Later token tiles read the same weights as the first.
  if (!work.has_tile || work.row_tile > 0 || !ptx::elect_one()) return;
  with_weight_boxes<kForm>(block, work, [&](auto boxes) {
#pragma unroll 1
    for (int k = work.k_begin, bytes = 0; k < work.k_end && bytes < kPrefetchBytes;
         ++k, bytes += plan.tile_width * kBlockRowBytes) {
      boxes(k, [&](int, const auto& box) { ptx::prefetch_box(box, policy); });
    }
  });
}

/// One warp plays it.
template <typename Kind>
__device__ __forceinline__ void run_weight_loader(const Block& block) {
  constexpr Form kForm = Kind::kForm;
  // The next ticket is asked for this many slots before a task's end, to hide the draw, and for
  // experts the look at the routing too.
  constexpr int kSlotsAhead = kForm == Form::kExperts ? 3 : 2;
  Mailbox mailbox(block);
  RingWriter<kWeightSide> ring(block);
  for (;;) {
    const Assignment next = mailbox.take_as_warp(block.lane);
    if (next.ticket == kNoTicket) break;
    const Task& work = next.task;
    if (block.combines(work)) continue;
    if (block.normalizes(work)) {
      if (block.lane == 0) block.shared.ticket_wanted.arrive_in(0);
      __syncwarp();
      continue;
    }
    const StageSchedule& stage = block.stage(work);

    const Operand weights{block.weight_offset(),
                          work.needs_weights ? stage.plan.tile_width * kBlockRowBytes : 0,
                          work.weight_partner, ptx::cache_policy(stage.plan.stream_weights)};

    int ask_from = work.k_end - kSlotsAhead * stage.plan.slot_depth;
    const auto ask_in_time = [&](int k) {
      if (k >= ask_from && block.lane == 0) block.shared.ticket_wanted.arrive_in(0);
      __syncwarp();
      if (k >= ask_from) ask_from = work.k_end;
    };
    const std::uint32_t first_slot = ring.next_slot();
    bool is_waiting = kForm == Form::kChain && stage.plan.waiting_window_kib != 0 &&
                      (first_slot == 0 || block.schedule().row_tiles == 1);
    const Gatherer<kWeightSide> gatherer(block, work);
    const WeightScaleLoader<Kind::kPrecision> load_scales(block, work);
    const auto gather = [&](std::uint32_t slot, ptx::Barrier& filled, int k, int blocks) {
      gatherer(slot, filled, k, blocks);
      load_scales(slot, filled, k, blocks);
    };
    with_weight_boxes<kForm>(block, work, [&](auto boxes) {
    // A slot at a time while it waits, so that the usual loop pays nothing for this.
#pragma unroll 1
      for (int k = work.k_begin; k < work.k_end;) {
        ptx::Barrier& input = block.shared.slot_filled[kInputSide][first_slot % kRingSlots];
        if (is_waiting) is_waiting = !__any_sync(~0U, input.has_passed(first_slot / kRingSlots));
        ring.set_window(1024 *
                        (is_waiting ? stage.plan.waiting_window_kib : stage.plan.window_kib));
        const int end = is_waiting ? smaller(k + stage.plan.slot_depth, work.k_end) : work.k_end;
        ring.stream(work, k, end, weights, boxes, ask_in_time, gather);
        k = end;
      }
    });

    const auto leave_to_input_loader = [&](int slots, int bytes) {
#pragma unroll 1
      for (int i = 0; i < slots; ++i) ring.fill(bytes, 0, [](std::uint32_t, ptx::Barrier&) {});
    };
    if (work.is_finisher) {
      leave_to_input_loader(work.split * partial_slots_per_piece(stage), partial_slot_bytes(block));
    }
    if (const int addends = block.addend_count(work); addends > 0) {
      const Chunks& chunks = block.operands(work).chunks;
      leave_to_input_loader(addends * chunks.count, addend_slot_bytes(chunks));
    }
  }
  if (block.is_in_cluster()) ring.drain();
}

}  // namespace tilepipe::kernels
