// The role that loads what other tasks produce. It is the only one that waits on global memory.
#pragma once

#include "kernels/chain/ring.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

/// One warp plays it: all lanes poll flags, and one issues the loads.
class InputLoader {
 public:
  __device__ __forceinline__ explicit InputLoader(const Block& block)
      : block_(block),
        ring_(block.shared, 1),
        policy_(ptx::cache_policy(/*evict_first=*/false)),
        has_stopped_waiting_(block.instrumented && block.parameters.probe.skip_waits) {}

  __device__ __forceinline__ void run() {
    Mailbox mailbox(block_.shared);
    for (;;) {
      const Assignment next = mailbox.take_as_warp(block_.lane);
      if (next.ticket == kNoTicket) return;
      waited_ns_ = 0;
      load_tokens(next);
      if (next.task.is_finisher && next.task.split > 0) load_partials(next);
      if (block_.adds_residual(next.task) && ptx::elect_one()) load_residual(next.task);
      __syncwarp();
      if (TaskRecord* record = block_.record(next.ticket)) record->input_wait_ns = waited_ns_;
    }
  }

 private:
  /// Moves `flags.begin` past what is published, waiting until it reaches `needed`.
  __device__ __forceinline__ void await_flags(const Assignment& next, FlagRange& flags,
                                              int needed) {
    if (flags.begin >= needed) return;
    const ChainParameters& parameters = block_.parameters;
    const auto ready = [&] {
      for (;;) {
        const int flag = flags.begin + block_.lane;
        const bool is_published =
            flag < flags.end && observe(parameters.signals.flags[flag]) == next.epoch;
        const int leading = __clz(__brev(~__ballot_sync(~0U, is_published)));
        flags.begin += leading;
        if (flags.begin >= needed) return true;
        if (leading < 32) return false;
      }
    };
    if (!has_stopped_waiting_) {
      const std::uint64_t start_ns = block_.instrumented ? now_ns() : 0;
      const Deadline deadline{parameters.timeout_ns, &parameters.signals.header->abandoned,
                              next.epoch};
      const WaitResult result =
          await(deadline, ready, [](bool decision) { return __any_sync(~0U, decision) != 0; });
      if (result != WaitResult::kReady) poison(next, flags.begin, result);
      if (block_.instrumented) waited_ns_ += now_ns() - start_ns;
    }
    if (has_stopped_waiting_) flags.begin = flags.end;
    __syncwarp();  // Passes each lane's acquire on to the lane that loads.
    ptx::fence_global_for_tma();
  }

  /// The loads go on, on whatever memory holds, so that every role drains as usual.
  __device__ __forceinline__ void poison(const Assignment& next, int flag, WaitResult result) {
    const ChainParameters& parameters = block_.parameters;
    if (result == WaitResult::kTimedOut) {
      record_miss(*parameters.missed_deadline, block_.schedule(), next.task, flag, next.epoch,
                  observe(parameters.signals.flags[flag]));
    }
    // The other block of a pair may be about to receive those loads too.
    if (block_.lane < block_.schedule().cluster_size) {
      ptx::store_in(block_.lane, &block_.shared.poisoned, 1);
    }
    has_stopped_waiting_ = true;
  }

  __device__ __forceinline__ void load_tokens(const Assignment& next) {
    const Task& work = next.task;
    const Schedule& schedule = block_.schedule();
    const int depth = block_.stage(work).plan.slot_depth;
    FlagRange flags = input_flags(schedule, work, work.k_begin, work.k_end);
    for (int k = work.k_begin; k < work.k_end;) {
      await_flags(next, flags, input_flags(schedule, work, k, smaller(k + depth, work.k_end)).end);
      int k_ready = work.k_end;
      if (flags.begin < flags.end) {
        const int blocks = smaller(blocks_before_flag(schedule, work, flags.begin), work.k_end) - k;
        k_ready = k + blocks == work.k_end ? work.k_end : k + blocks / depth * depth;
      }
      if (ptx::elect_one()) load_token_blocks(work, k, k_ready);
      __syncwarp();
      k = k_ready;
    }
  }

  __device__ __forceinline__ void load_token_blocks(const Task& work, int k_begin, int k_end) {
    SharedStorage& shared = block_.shared;
    const int depth = block_.stage(work).plan.slot_depth;
    const int block_bytes = block_.operands(work).block_bytes;
    const int box_bytes = smaller(block_.parameters.token_rows, kWarpgroupRows) * kBlockRowBytes;
    const int boxes = ceil_div(work.rows, kWarpgroupRows);
    const bool is_shared = block_.is_paired() && work.pairing == Pairing::kSharedTokens;
    const CUtensorMap* map = &block_.maps[work.stage].input;

    for (int k = k_begin; k < k_end; k += depth) {
      const int blocks = smaller(k_end - k, depth);
      const Slot slot = ring_.acquire(blocks * block_bytes, blocks * boxes * box_bytes);
#pragma unroll 1
      for (int i = 0; i < blocks; ++i) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (half >= boxes) break;
          const std::uint32_t place = slot.address(shared) + i * block_bytes + half * box_bytes;
          const ptx::Box box{map, (k + i) * kBlockK,
                             work.row_tile * kTileRows + half * kWarpgroupRows};
          if (!is_shared) {
            ptx::load_box(place, box, slot.filled(shared), policy_);
          } else if (((k + i + half) & 1) == block_.rank) {
            ptx::load_box_for_pair(place, box, slot.filled(shared), policy_);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void load_partials(const Assignment& next) {
    const Task& work = next.task;
    const Schedule& schedule = block_.schedule();
    const int slot_bytes = partial_slot_bytes(block_);
    const int piece_bytes = slot_bytes / kChunkColumns * block_.stage(work).plan.tile_width;
    FlagRange flags = addend_flags(schedule, work);
    const int first_flag = flags.begin;
    for (int split = 0; split < work.split; ++split) {
      await_flags(next, flags, smaller(first_flag + split + 1, flags.end));
      if (ptx::elect_one()) {
        const float* piece = block_.parameters.partials + partial_offset(schedule, work, split);
        for (int done = 0; done < piece_bytes; done += slot_bytes) {
          const int bytes = work.has_tile ? smaller(piece_bytes - done, slot_bytes) : 0;
          const Slot slot = ring_.acquire(slot_bytes, bytes);
          if (bytes == 0) continue;
          ptx::load_bytes(slot.address(block_.shared), piece + done / sizeof(float), bytes,
                          slot.filled(block_.shared));
        }
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void load_residual(const Task& work) {
    const StageSchedule& stage = block_.stage(work);
    const int bytes = residual_slot_bytes(block_);
    for (int chunk = 0; chunk < output_chunks(stage); ++chunk) {
      const Slot slot = ring_.acquire(bytes, work.has_tile ? bytes : 0);
      if (!work.has_tile) continue;
      const ptx::Box box{&block_.residual_map,
                         work.column_tile * stage.tile_columns + chunk * kChunkColumns,
                         work.row_tile * kTileRows};
      ptx::load_box(slot.address(block_.shared), box, slot.filled(block_.shared), policy_);
    }
  }

  const Block& block_;
  RingWriter ring_;  ///< Only the elected lane's copy advances.
  std::uint64_t policy_;
  bool has_stopped_waiting_;
  std::uint64_t waited_ns_ = 0;
};

}  // namespace tilepipe::kernels
