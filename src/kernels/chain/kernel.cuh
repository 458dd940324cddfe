// The chain kernel for sm_90a: all GEMMs of a chain in one persistent launch.
//
//   scheduler --mail--> weight loader --+
//                       input loader  --+--ring--> 2 math warpgroups --chunks--> store warp
//                            ^                                                       |
//                            +---------------- flags in global memory ---------------+
#pragma once

#include "kernels/chain/bias.cuh"
#include "kernels/chain/combine.cuh"
#include "kernels/chain/epilogue.cuh"
#include "kernels/chain/input_loader.cuh"
#include "kernels/chain/main_loop.cuh"
#include "kernels/chain/norm.cuh"
#include "kernels/chain/row_scales.cuh"
#include "kernels/chain/scheduler.cuh"
#include "kernels/chain/split_sums.cuh"
#include "kernels/chain/store_warp.cuh"
#include "kernels/chain/weight_loader.cuh"

namespace tilepipe::kernels {

// The first warpgroup's four warps, and how the 64K registers are shared out.
enum Role : int { kWeightLoader, kInputLoader, kStoreWarp, kScheduler, kFirstMathWarp };
template <typename Kind>
inline constexpr int kHelperRegisters = Kind::kPrecision != Precision::k16Bit ? 72
                                        : Kind::kForm == Form::kExperts       ? 56
                                                                              : 40;
template <typename Kind>
inline constexpr int kMathRegisters = (3 * 168 - kHelperRegisters<Kind>) / 2;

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
      : tile(tile), ring(ring), chunks(chunks) {
    prefetch_row_scales(tile);
  }

  __device__ __forceinline__ void store(ptx::Sums& sums) {
    Finisher<Kind> finisher(tile, ring, chunks);
    apply_row_scales(tile, sums);
    finisher.store(sums);
  }

  const MathTask& tile;
  RingReader& ring;
  ChunkWriter& chunks;
};

template <typename Kind>
__device__ __forceinline__ void run_math_warp(const Block& block, int warp) {
  Mailbox mailbox(block);
  RingReader ring(block);
  ChunkWriter chunks(block);
  Assignment next = run_norm_tasks<Kind>(block, mailbox, warp);
  ptx::Sums sums = {};
  for (std::uint32_t task_number = 1; next.ticket != kNoTicket;
       ++task_number, next = mailbox.take_as_warp(block.lane)) {
    if constexpr (Kind::kForm == Form::kExperts) {
      if (block.combines(next.task))
        return combine_to_the_end<typename Kind::Element>(block, mailbox, next, warp);
    }
    const Task& work = next.task;
    const auto mark = [&](std::uint64_t TaskRecord::*time) {
      if (warp == 0 && work.has_tile) block.mark(next.ticket, time);
    };
    mark(&TaskRecord::taken_ns);

    const MathTask tile(block, work, warp);
    std::conditional_t<Kind::kPrecision == Precision::kFp8, LateFinisher<Kind>, Finisher<Kind>>
        finisher(tile, ring, chunks);
    if (block.instrumented) {
      ring.wait_for_next();
      mark(&TaskRecord::first_data_ns);
    }

    multiply<Kind>(tile, task_number, ring, sums);
    mark(&TaskRecord::multiplied_ns);

    if (work.is_finisher) add_partials<Kind::kSums>(tile, ring, sums);
    mark(&TaskRecord::reduced_ns);
    spoil_if_poisoned<Kind>(block, sums);
    if (block.instrumented) {
      const Probe& probe = block.parameters.probe;
      if (probe.delays(work.stage, next.ticket)) sleep_ns(probe.delay_ns);
    }
    if (work.is_finisher) {
      finisher.store(sums);
    } else {
      store_partial<Kind::kSums>(tile, chunks, sums);
    }
    mark(&TaskRecord::stored_ns);
  }
}

/// A map's first use would otherwise wait for DRAM.
__device__ __forceinline__ void prefetch_load_maps(const Block& block) {
  if (block.form == Form::kGroups || block.lane >= block.schedule().stage_count) return;
  if (block.form == Form::kChain) ptx::prefetch_map(block.maps[block.lane].input);
  ptx::prefetch_map(block.maps[block.lane].weight);
}

template <typename Element, Precision kPrecision, typename Operands, bool kInstrumented>
__global__ __launch_bounds__(kChainThreads, 1) void chain_kernel(
    const __grid_constant__ ChainParameters parameters, const __grid_constant__ Operands operands) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
  constexpr Form kForm = Operands::kForm;
  using Kind = KernelKind<Element, kPrecision, kForm>;
  Block block{parameters,
              *reinterpret_cast<SharedStorage*>(shared_bytes),
              static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()),
              static_cast<int>(threadIdx.x % 32),
              kForm,
              kInstrumented,
              kPrecision};
  block.attach(operands);

  // Until wait_for_earlier_kernels(), only signal state and prefetch hints touch global memory.
  // This kernel never lets its successor start early, so the signal slot is free by now.
  SchedulerRole scheduler(block);
  if (warp >= kFirstMathWarp && ptx::elect_one()) {
    block.shared.init_share(warp - kFirstMathWarp, block.schedule().cluster_size);
  }
  __syncwarp();
  ptx::arrive_at_cluster();
  if (warp == kScheduler) {
    if (ptx::elect_one()) scheduler.draw_first();
  } else if (warp == kStoreWarp) {
    prefetch_first_weights<kForm>(block);
  } else if (warp == kInputLoader) {
    prefetch_load_maps(block);
  }
  __syncwarp();
  ptx::wait_for_cluster();

  if (warp < kFirstMathWarp) {
    ptx::shrink_registers<kHelperRegisters<Kind>>();
    if (warp == kScheduler) {
      if (ptx::elect_one()) scheduler.run();
    } else {
      ptx::wait_for_earlier_kernels();
      if (warp == kWeightLoader) {
        run_weight_loader<Kind>(block);
      } else if (warp == kInputLoader) {
        InputLoader(block).run();
      } else if (ptx::elect_one()) {
        run_store_warp(block);
      }
    }
  } else {
    ptx::grow_registers<kMathRegisters<Kind>>();
    ptx::wait_for_earlier_kernels();
    run_math_warp<Kind>(block, warp - kFirstMathWarp);
  }
}

template <DType kDType, typename Operands, bool kInstrumented>
const void* wide_kernel() {
  return reinterpret_cast<const void*>(
      &chain_kernel<FixedElement<kDType>, Precision::k16Bit, Operands, kInstrumented>);
}

template <DType kDType>
const void* chain_kernel_for(ChainVariant variant) {
  if (variant == ChainVariant::kShort) return wide_kernel<kDType, ShortOperands, false>();
  if (variant == ChainVariant::kLong) return wide_kernel<kDType, LongOperands, false>();
  return wide_kernel<kDType, LongOperands, true>();
}

template <Precision kPrecision>
const void* quantized_kernel_for(ChainVariant variant) {
  if (variant == ChainVariant::kShort) {
    return reinterpret_cast<const void*>(
        &chain_kernel<AnyElement, kPrecision, ScaledShortOperands, false>);
  }
  if (variant < ChainVariant::kExperts) {
    return reinterpret_cast<const void*>(
        &chain_kernel<AnyElement, kPrecision, ScaledLongOperands, true>);
  }
  return reinterpret_cast<const void*>(
      &chain_kernel<AnyElement, kPrecision, ScaledExpertOperands, true>);
}

}  // namespace tilepipe::kernels
