// The chain kernel for sm_90a: all GEMMs of a chain in one persistent launch.
//
//   scheduler -tasks--> weight loader --+
//                       input loader  --+--ring--> 2 math warpgroups --chunks--> store warp
//                            ^                                                       |
//                            +---------------- flags in global memory ---------------+
#pragma once

#include <algorithm>

#include "kernels/hopper/roles/input_loader.cuh"
#include "kernels/hopper/roles/math_warp.cuh"
#include "kernels/hopper/roles/scheduler.cuh"
#include "kernels/hopper/roles/store_warp.cuh"
#include "kernels/hopper/roles/weight_loader.cuh"

namespace tilepipe::kernels::hopper {

// The first warpgroup's four warps.
enum Role : int { kWeightLoader, kInputLoader, kStoreWarp, kScheduler, kFirstMathWarp };
inline constexpr int kStartingRegisters = 65536 / kThreads / 8 * 8;

/// What is compiled into a kernel, and what its roles are given.
template <WeightFormat FormatPolicy, Operation OperationPolicy, bool kInstrumented>
struct Kernel {
  using Format = FormatPolicy;
  using Operation = OperationPolicy;
  using FormatOperands = typename Format::template Operands<Operation::kStages>;

  static constexpr MainLoopTraits kLoop = traits(Format::kLoop);
  static constexpr KernelConfig kConfig{
      .is_ragged = Operation::kIsRagged,
      .gathers = Operation::kGathers,
      .has_layers = Operation::kHasLayers,
      .is_quantized = kLoop.is_quantized(),
      .quantizes_activations = kLoop.quantizes_activations(),
      .swapping = Operation::kIsRagged && kLoop.swapping == Swapping::kOptional ? Swapping::kNever
                                                                                : kLoop.swapping,
      .block_k = kLoop.block_k,
      .token_row_bytes = kLoop.token_row_bytes(),
      .weight_row_bytes = kLoop.weight_row_bytes(),
      .is_instrumented = kInstrumented};
  /// For each thread of the first warpgroup. The math warps get the rest.
  static constexpr int kHelperRegisters =
      std::max(Operation::kHelperRegisters,
               kInstrumented ? Format::kInstrumentedHelperRegisters : Format::kHelperRegisters);

  static bool serves(const Variant& variant) {
    return variant.main_loop == Format::kLoop && Format::serves(variant.dtype) &&
           variant.operation == Operation::kKind && (kInstrumented || !variant.has_probe);
  }

  Block block;
  Operation operation;
  Format format;
};

template <typename Parts>
__global__ __launch_bounds__(kThreads,
                             1) void chain_kernel(const __grid_constant__ Parameters parameters,
                                                  const __grid_constant__
                                                  typename Parts::Operation::Operands operands,
                                                  const __grid_constant__
                                                  typename Parts::FormatOperands format_operands) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  constexpr KernelConfig kConfig = Parts::kConfig;
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
  const Parts kernel{{parameters, *reinterpret_cast<SharedStorage*>(shared_bytes),
                      static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()),
                      static_cast<int>(threadIdx.x % 32), kConfig},
                     typename Parts::Operation(operands),
                     typename Parts::Format(format_operands)};
  const Block& block = kernel.block;

  // Until wait_for_earlier_kernels(), only signal state and prefetch hints touch global memory.
  // This kernel never lets its successor start early, so the signal slot is free by now.
  SchedulerRole scheduler(block, kernel.operation);
  if (warp >= kFirstMathWarp && ptx::elect_one()) {
    block.shared.init_share(warp - kFirstMathWarp, block.schedule().cluster_size);
  }
  __syncwarp();
  ptx::arrive_at_cluster();
  if (warp == kScheduler) {
    if (ptx::elect_one()) scheduler.draw_first();
  } else if (warp == kStoreWarp) {
    prefetch_first_weights(kernel);
  } else if (warp == kInputLoader) {
    kernel.operation.prefetch_load_maps(block);  // A map's first use would otherwise wait for DRAM.
  }
  __syncwarp();
  ptx::wait_for_cluster();

  if (warp < kFirstMathWarp) {
    ptx::shrink_registers<Parts::kHelperRegisters>();
    if (warp == kScheduler) {
      if (ptx::elect_one()) scheduler.run();
    } else {
      ptx::wait_for_earlier_kernels();
      if (warp == kWeightLoader) {
        run_weight_loader(kernel);
      } else if (warp == kInputLoader) {
        InputLoader(kernel).run();
      } else if (ptx::elect_one()) {
        run_store_warp(block, kernel.operation);
      }
    }
  } else {
    ptx::grow_registers<(3 * kStartingRegisters - Parts::kHelperRegisters) / 2>();
    ptx::wait_for_earlier_kernels();
    run_math_warp(kernel, warp - kFirstMathWarp);
  }
}

}  // namespace tilepipe::kernels::hopper
