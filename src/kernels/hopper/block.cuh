// One thread block's shared memory, and the context that all of its roles share.
#pragma once

#include <cstdint>

#include "kernels/hopper/parameters.hpp"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels::hopper {

inline constexpr int kMathWarps = 8;
enum Loader : int { kInputSide, kWeightSide, kLoaders };

inline constexpr int kQueueSlots = 4;
inline constexpr int kMostLateFlags = 16;
inline constexpr int kChunkBuffers = 4;
inline constexpr int kChunkBytes = kWarpgroupRows * kChunkColumns * kElementBytes;

/// With FP8 tokens the last chunk buffer holds scales instead: a word for each row of the
/// ring, which is as much as any operand needs.
inline constexpr int kRingBytesPerScaleByte = kBlockRowBytes / 4;
static_assert(kRingBytes / kRingBytesPerScaleByte <= kChunkBytes);

/// What a kernel's policies settle for all of its parts. These are constants, so a test of one
/// costs nothing. policies.cuh says what they mean.
struct KernelConfig {
  bool is_ragged;
  bool gathers;
  bool has_layers;
  bool is_quantized;
  bool quantizes_activations;
  Swapping swapping;
  int block_k;
  int token_row_bytes;
  int weight_row_bytes;
  bool is_instrumented;
};

/// A task as the scheduler posts it to the other roles.
struct Assignment {
  Task task;
  int ticket;  ///< kNoTicket tells them to leave.
  std::uint32_t epoch;
};

struct SharedStorage {
  /// wgmma always reads 64 token rows, so with fewer it reads on into whatever follows them. Rows
  /// are independent, and those are never stored.
  alignas(1024) std::uint8_t ring[kRingBytes];
  alignas(1024) std::uint8_t chunks[kChunkBuffers][kChunkBytes];

  ptx::Barrier slot_filled[kLoaders][kRingSlots];
  ptx::Barrier slot_released[kRingSlots];
  ptx::Barrier chunk_filled[kChunkBuffers];

  ptx::Barrier task_posted[kQueueSlots];
  ptx::Barrier task_read[kQueueSlots];
  ptx::Barrier ticket_wanted;
  ptx::Barrier ticket_received;

  std::uint64_t received_ticket;
  Assignment tasks[kQueueSlots];

  /// Where in x each row of a gathered tile starts, in units of 16 bytes.
  alignas(16) std::uint32_t row_starts[kTileRows];

  int late_flags[kMostLateFlags];
  float norm_totals[kMathWarps];

  /// Set once an input has missed its deadline. From then on every tile is stored as NaN.
  std::uint32_t poisoned;
  /// Counters, where a waiter may be more than one phase of a barrier away.
  std::uint32_t chunks_released;
  std::uint32_t leader_products;  ///< Tasks that the first warpgroup has multiplied.

  /// One thread of each math warp sets up a share. Lanes cannot: the instruction is a uniform one,
  /// and looping it over them takes microseconds.
  TILEPIPE_DEVICE void init_share(int warp, int cluster_size) {
#pragma unroll
    for (int i = 0; i < kRingSlots / kMathWarps; ++i) {
      const int slot = warp + i * kMathWarps;
      slot_filled[kInputSide][slot].init(1);
      slot_filled[kWeightSide][slot].init(1);
      slot_released[slot].init(kMathWarps * cluster_size);
    }
    static_assert(kChunkBuffers == kQueueSlots && kQueueSlots < kMathWarps);
    if (warp < kQueueSlots) {
      chunk_filled[warp].init(kMathWarps / 2);
      task_posted[warp].init(1);
      task_read[warp].init(kMathWarps + kLoaders + 1);  // And the store warp.
    } else if (warp == kQueueSlots) {
      ticket_wanted.init(kLoaders * cluster_size);
      ticket_received.init(1);
      poisoned = chunks_released = leader_products = 0;
    }
    ptx::publish_barriers();
    ptx::fence_shared_for_tma();
  }
};
static_assert(sizeof(SharedStorage) <= kSharedBytes);

struct Block {
  const Parameters& parameters;
  SharedStorage& shared;
  int rank;
  int lane;
  KernelConfig config;

  TILEPIPE_DEVICE const Schedule& schedule() const { return parameters.schedule; }
  /// The number of this block's cluster.
  TILEPIPE_DEVICE int worker() const {
    return static_cast<int>(blockIdx.x) >> schedule().cluster_shift;
  }

  TILEPIPE_DEVICE std::uint32_t chunk_buffers() const {
    return config.quantizes_activations ? kChunkBuffers - 1 : kChunkBuffers;
  }
  /// The scales of the operand at this offset in the ring.
  TILEPIPE_DEVICE std::uint8_t* scales_of(std::uint32_t offset) const {
    return shared.chunks[kChunkBuffers - 1] + offset / kRingBytesPerScaleByte;
  }
  /// The same from one address in shared memory to another.
  TILEPIPE_DEVICE std::uint32_t scales_at(std::uint32_t address) const {
    return ptx::shared_address(scales_of(address - ptx::shared_address(shared.ring)));
  }
  /// Where a K block's weights start.
  TILEPIPE_DEVICE int weight_offset() const {
    return schedule().token_box_rows * config.token_row_bytes;
  }

  /// The next ticket is drawn once kLoaders warps of each block of the cluster have asked.
  TILEPIPE_DEVICE void ask_for_ticket(bool is_due = true) const {
    shared.ticket_wanted.arrive_in(0, is_due && lane == 0);
    __syncwarp();
  }

  TILEPIPE_DEVICE bool skips_waits() const {
    return config.is_instrumented && parameters.probe.skip_waits;
  }
  TILEPIPE_DEVICE Omission omission() const {
    return config.is_instrumented ? parameters.probe.omission : Omission::kNothing;
  }
  TILEPIPE_DEVICE bool drops(int ticket) const {
    return config.is_instrumented && ticket == parameters.probe.dropped_ticket;
  }
  /// Where the tracer wants the ticket's times, or null.
  TILEPIPE_DEVICE TaskRecord* record(int ticket) const {
    TaskRecord* records = config.is_instrumented ? parameters.probe.records : nullptr;
    return records == nullptr ? nullptr : records + ticket * schedule().cluster_size + rank;
  }
  TILEPIPE_DEVICE void mark(int ticket, std::uint64_t TaskRecord::*time) const {
    if (TaskRecord* target = record(ticket)) target->*time = now_ns();
  }
};

/// A role's view of the scheduler's posts. Each role sees every assignment, in order.
class TaskQueue {
 public:
  TILEPIPE_DEVICE explicit TaskQueue(const Block& block) : block_(block) {}

  /// For a role that one thread plays.
  TILEPIPE_DEVICE Assignment take() {
    Assignment assignment = peek();
    settle(assignment.task);
    block_.shared.task_read[count_++ % kQueueSlots].arrive();
    return assignment;
  }

  TILEPIPE_DEVICE Assignment take_as_warp() {
    Assignment assignment = peek();
    Task& work = assignment.task;
    for (int* field :
         {&assignment.ticket, &work.stage, &work.row_tile, &work.column_tile, &work.split,
          &work.k_begin, &work.k_end, &work.rows, &work.weight_sharers, &work.token_sharers}) {
      *field = ptx::uniform(*field);
    }
    work.needs_weights = ptx::uniform(work.needs_weights);
    work.has_tile = ptx::uniform(work.has_tile);
    work.is_finisher = ptx::uniform(work.is_finisher);
    if (block_.config.has_layers)
      work.kind = static_cast<StageKind>(ptx::uniform(static_cast<int>(work.kind)));
    if (block_.config.is_ragged) {
      work.weight = ptx::uniform(work.weight);
      work.first_row = ptx::uniform(work.first_row);
    }
    settle(work);
    block_.shared.task_read[count_++ % kQueueSlots].arrive_as_warp(block_.lane);
    return assignment;
  }

 private:
  /// Tells the compiler what the operation rules out.
  TILEPIPE_DEVICE void settle(Task& work) const {
    if (block_.config.is_ragged) {
      work.split = work.k_begin = 0;
      work.is_finisher = true;
    } else {
      work.weight = 0;
    }
    if (block_.config.has_layers) return;
    work.stage = 0;
    work.kind = StageKind::kGemm;
  }

  TILEPIPE_DEVICE Assignment peek() {
    block_.shared.task_posted[count_ % kQueueSlots].wait(count_ / kQueueSlots);
    return block_.shared.tasks[count_ % kQueueSlots];
  }

  const Block& block_;
  std::uint32_t count_ = 0;
};

}  // namespace tilepipe::kernels::hopper
