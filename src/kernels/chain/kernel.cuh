// The chain kernel for sm_90a: all GEMMs of a chain in one persistent launch.
//
//   scheduler --mail--> weight loader --+
//                       input loader  --+--ring--> 2 math warpgroups --chunks--> store warp
//                            ^                                                       |
//                            +---------------- flags in global memory ---------------+
#pragma once

#include "kernels/chain/input_loader.cuh"
#include "kernels/chain/math_warp.cuh"
#include "kernels/chain/scheduler.cuh"
#include "kernels/chain/store_warp.cuh"
#include "kernels/chain/weight_loader.cuh"

namespace tilepipe::kernels {

// The first warpgroup's four warps.
enum Role : int { kWeightLoader, kInputLoader, kStoreWarp, kScheduler, kFirstMathWarp };
inline constexpr int kStartingRegisters = 65536 / kChainThreads / 8 * 8;

/// For each of their threads. The math warps get the rest of what the block starts with.
template <typename Kind, bool kInstrumented>
constexpr int helper_registers() {
  if (Kind::kPrecision != Precision::k16Bit) return kInstrumented ? 72 : 56;
  return Kind::kForm == Form::kExperts ? 56 : 40;
}

/// A map's first use would otherwise wait for DRAM.
__device__ __forceinline__ void prefetch_load_maps(const Block& block) {
  if (block.form == Form::kGroups || block.lane >= block.schedule().stage_count) return;
  const StageMaps& maps = block.maps[block.lane];
  if (block.form == Form::kChain) {
    const Schedule& schedule = block.schedule();
    if (schedule.tokens >= schedule.token_box_rows) ptx::prefetch_map(maps.input);
    if (schedule.tokens < schedule.row_tiles * schedule.token_box_rows)
      ptx::prefetch_map(maps.input_tail);
  }
  ptx::prefetch_map(maps.weight);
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

  constexpr int kHelperRegisters = helper_registers<Kind, kInstrumented>();
  if (warp < kFirstMathWarp) {
    ptx::shrink_registers<kHelperRegisters>();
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
    ptx::grow_registers<(3 * kStartingRegisters - kHelperRegisters) / 2>();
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
#ifndef TILEPIPE_QUICK_BUILD
  if (variant == ChainVariant::kLong) return wide_kernel<kDType, LongOperands, false>();
#endif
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
