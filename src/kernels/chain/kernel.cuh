// The chain kernel for sm_90a: all GEMMs of a chain in one persistent launch.
//
//   scheduler --mail--> weight loader --+
//                       input loader  --+--ring--> 2 math warpgroups --chunks--> store warp
//                            ^                                                       |
//                            +---------------- flags in global memory ---------------+
#pragma once

#include "kernels/chain/epilogue.cuh"
#include "kernels/chain/input_loader.cuh"
#include "kernels/chain/scheduler.cuh"
#include "kernels/chain/store_warp.cuh"
#include "kernels/chain/weight_loader.cuh"

namespace tilepipe::kernels {

// The first warpgroup's four warps, and how the 64K registers are shared out.
enum Role : int { kWeightLoader, kInputLoader, kStoreWarp, kScheduler, kFirstMathWarp };
inline constexpr int kHelperRegisters = 72;
inline constexpr int kMathRegisters = 216;

__device__ __forceinline__ void sleep_ns(int duration_ns) {
  const std::uint64_t start_ns = now_ns();
  while (ptx::uniform(static_cast<std::int64_t>(now_ns() - start_ns) < duration_ns))
    __nanosleep(200);
}

template <DType kDType>
__device__ __forceinline__ void run_math_warp(const Block& block, int warp) {
  Mailbox mailbox(block.shared);
  RingCursor ring;
  std::uint32_t chunk_count = 0;
  ptx::Sums sums = {};
  for (;;) {
    const Assignment next = mailbox.take_as_warp(block.lane);
    if (next.ticket == kNoTicket) return;
    const Task& work = next.task;
    const auto mark = [&](std::uint64_t TaskRecord::*time) {
      if (warp == 0 && work.has_tile) block.mark(next.ticket, time);
    };
    mark(&TaskRecord::taken_ns);

    const StagePlan& plan = block.stage(work).plan;
    const StageOperands& operands = block.operands(work);
    const int first_row = warp / 4 * kWarpgroupRows;
    const Product product{work.k_end - work.k_begin, plan.slot_depth, operands.block_bytes,
                          first_row * kBlockRowBytes, block.parameters.token_rows * kBlockRowBytes};
    Epilogue<kDType> epilogue(block, work, warp, ring, chunk_count);
    epilogue.fetch_bias();
    if (block.instrumented) {
      const Slot first{ring.number, 0};
      first.filled(block.shared).wait(first.phase());
      mark(&TaskRecord::first_data_ns);
    }
    if (work.has_tile && first_row < work.rows) {
      multiply<kDType>(block, product, plan.tile_width, operands.transposed, ring, sums);
    } else {
      pass_over(block, product, ring);
    }
    mark(&TaskRecord::multiplied_ns);

    if (work.is_finisher) epilogue.add_partials(sums);
    mark(&TaskRecord::reduced_ns);
    epilogue.spoil_if_poisoned(sums);
    if (block.instrumented) {
      const Probe& probe = block.parameters.probe;
      if (probe.delays(work.stage, next.ticket)) sleep_ns(probe.delay_ns);
    }
    if (work.is_finisher) {
      epilogue.store_output(sums);
    } else {
      epilogue.store_partial(sums);
    }
    mark(&TaskRecord::stored_ns);
  }
}

/// A map's first use would otherwise wait for DRAM.
__device__ __forceinline__ void prefetch_load_maps(const Block& block) {
  if (block.lane >= block.schedule().stage_count) return;
  ptx::prefetch_map(block.maps[block.lane].input);
  ptx::prefetch_map(block.maps[block.lane].weight);
}

template <DType kDType, int kStages, bool kInstrumented>
__global__ __launch_bounds__(kChainThreads, 1) void chain_kernel(
    const __grid_constant__ ChainParameters parameters,
    const __grid_constant__ TensorMaps<kStages> maps) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
  const Block block{parameters,
                    maps.gate,
                    maps.residual,
                    maps.stages,
                    *reinterpret_cast<SharedStorage*>(shared_bytes),
                    static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()),
                    static_cast<int>(threadIdx.x % 32),
                    kInstrumented};

  // Until wait_for_earlier_kernels(), only signal state and prefetch hints touch global memory.
  // This kernel never lets its successor start early, so the signal slot is free by now.
  SchedulerRole scheduler(block);
  if (warp == kScheduler) {
    if (ptx::elect_one()) scheduler.draw_first();
  } else if (warp == kWeightLoader) {
    if (ptx::elect_one()) prefetch_first_weights(block);
  } else if (warp == kInputLoader) {
    prefetch_load_maps(block);
  } else if (warp == kStoreWarp) {
    block.shared.init(block.lane, block.schedule().cluster_size);
    ptx::fence_shared_for_tma();
  }
  __syncthreads();
  if (block.is_paired()) ptx::sync_cluster_after_init();

  if (warp < kFirstMathWarp) {
    ptx::shrink_registers<kHelperRegisters>();
    if (warp != kScheduler) ptx::wait_for_earlier_kernels();
    if (warp == kInputLoader) {
      InputLoader(block).run();
    } else if (ptx::elect_one()) {
      if (warp == kScheduler) {
        scheduler.run();
      } else if (warp == kWeightLoader) {
        run_weight_loader(block);
      } else {
        run_store_warp(block);
      }
    }
  } else {
    ptx::grow_registers<kMathRegisters>();
    ptx::wait_for_earlier_kernels();
    run_math_warp<kDType>(block, warp - kFirstMathWarp);
  }
}

template <DType kDType>
const void* chain_kernel_for(ChainVariant variant) {
  switch (variant) {
    case ChainVariant::kShort:
      return reinterpret_cast<const void*>(&chain_kernel<kDType, kShortChain, false>);
    case ChainVariant::kLong:
      return reinterpret_cast<const void*>(&chain_kernel<kDType, kMaxLayers, false>);
    case ChainVariant::kInstrumented: break;
  }
  return reinterpret_cast<const void*>(&chain_kernel<kDType, kMaxLayers, true>);
}

}  // namespace tilepipe::kernels
