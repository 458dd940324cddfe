// The role of the eight warps that multiply.
#pragma once

#include "kernels/chain/bias.cuh"
#include "kernels/chain/combine.cuh"
#include "kernels/chain/epilogue.cuh"
#include "kernels/chain/main_loop.cuh"
#include "kernels/chain/norm.cuh"
#include "kernels/chain/row_scales.cuh"
#include "kernels/chain/split_sums.cuh"

namespace tilepipe::kernels {

__device__ __forceinline__ void sleep_ns(int duration_ns) {
  const std::uint64_t start_ns = now_ns();
  while (ptx::uniform(static_cast<std::int64_t>(now_ns() - start_ns) < duration_ns)) {
    __nanosleep(200);
  }
}

/// What turns a finisher's sums into output.
template <typename Kind>
struct Finisher {
  __device__ __forceinline__ Finisher(const MathTask& tile, RingReader& ring, ChunkWriter& chunks)
      : bias(tile), epilogue(tile, ring, chunks) {}

  __device__ __forceinline__ void store(ptx::Sums& sums) {
    bias.add_to(sums);
    epilogue.store(sums);
  }

  TileBias<Kind> bias;
  Epilogue<Kind> epilogue;
};

/// The FP8 loop leaves no registers to spare, so there it is built when it is needed.
template <typename Kind>
struct LateFinisher {
  __device__ __forceinline__ LateFinisher(const MathTask& tile, RingReader& ring,
                                          ChunkWriter& chunks)
      : tile(tile),
        ring(ring),
        chunks(chunks),
        has_vectors(has_bias(tile) || has_row_scales(tile)) {
    prefetch_row_scales(tile);
  }

  __device__ __forceinline__ void store(ptx::Sums& sums) {
    if (has_vectors) [[unlikely]] {
      const TileBias<Kind> bias(tile);
      apply_row_scales(tile, sums);
      bias.add_to(sums);
    }
    Epilogue<Kind>(tile, ring, chunks).store(sums);
  }

  const MathTask& tile;
  RingReader& ring;
  ChunkWriter& chunks;
  bool has_vectors;
};

/// With few tokens each epilogue runs once, and spends over a microsecond on fetching its code past
/// the weights. A block that starts in a later stage has time to spare, so it goes through the
/// motions of finishing a tile, which brings the code to the cache that it shares with its
/// neighbours. One warpgroup does so for the first stage, and the other for the task's.
__device__ __forceinline__ Task rehearsal_of(const Block& block, Task work, int warp) {
  if (warp < kMathWarps / 2) work.stage = 0;
  work.split = block.stage(work).plan.splits > 1 ? 1 : 0;
  work.rows = kTileRows;
  work.has_tile = work.is_finisher = true;
  return work;
}

template <typename Kind>
__device__ __forceinline__ void run_math_warp(const Block& block, int warp) {
  Mailbox mailbox(block);
  RingReader ring(block);
  ChunkWriter chunks(block);
  Assignment next = run_norm_tasks<Kind>(block, mailbox, warp);
  ptx::Sums sums = {};
  bool rehearses = Kind::kForm == Form::kChain && Kind::kPrecision == Precision::kFp8 &&
                   !block.instrumented && next.task.stage > 0;
  if (rehearses) next.task = rehearsal_of(block, next.task, warp);
  for (std::uint32_t task_number = 1; next.ticket != kNoTicket;) {
    if constexpr (Kind::kForm == Form::kExperts) {
      if (block.combines(next.task))
        return combine_to_the_end<typename Kind::Element>(block, mailbox, next, warp);
    }
    const Task& work = next.task;
    const auto mark = [&](std::uint64_t TaskRecord::*time) {
      if (warp == 0 && work.has_tile) block.mark(next.ticket, time);
    };
    mark(&TaskRecord::taken_ns);

    const MathTask tile(block, work, warp, rehearses);
    std::conditional_t<Kind::kPrecision == Precision::kFp8, LateFinisher<Kind>, Finisher<Kind>>
        finisher(tile, ring, chunks);
    if constexpr (Kind::kPrecision != Precision::k16Bit) {
#pragma unroll
      for (int i = 0; i < Kind::kSums; ++i) sums[i] = 0;
    }
    if (!rehearses) {
      if (block.instrumented) {
        ring.wait_for_next();
        mark(&TaskRecord::first_data_ns);
      }
      multiply<Kind>(tile, task_number, ring, sums);
      mark(&TaskRecord::multiplied_ns);
    }

    if (work.is_finisher) add_partials<Kind>(tile, ring, sums);
    mark(&TaskRecord::reduced_ns);
    spoil_if_poisoned<Kind>(block, sums);
    if (block.instrumented) {
      const Probe& probe = block.parameters.probe;
      if (probe.delays(work.stage, next.ticket)) sleep_ns(probe.delay_ns);
    }
    if (work.is_finisher) {
      finisher.store(sums);
    } else {
      store_partial<Kind>(tile, chunks, sums);
    }
    mark(&TaskRecord::stored_ns);

    if (rehearses) {
      ring.start_over();
      meet_norm_warps();  // Nobody may still be writing to a chunk buffer.
      rehearses = false;
      next.task = block.task_of(next.ticket);  // Keeping it would take registers.
    } else {
      ++task_number;
      next = mailbox.take_as_warp(block.lane);
    }
  }
}

}  // namespace tilepipe::kernels
