// The decode kernel for sm_90a: every stage of a call with few tokens, in one persistent launch.
// Its one aim is to keep DRAM busy: while a stage waits for the last tiles of the one before, its
// weights go on streaming into shared memory.
//
//   scheduler -tickets--> weight loader --+
//                         input loader  --+--> 2 math warpgroups --partials, to the whole cluster-+
//                              ^                                                                  |
//                              +------------- flags <---- publisher <---- epilogue warps
//                              <---------+
#pragma once

#include "kernels/decode/epilogue.cuh"
#include "kernels/decode/input_loader.cuh"
#include "kernels/decode/math_warp.cuh"
#include "kernels/decode/publisher.cuh"
#include "kernels/decode/scheduler.cuh"
#include "kernels/decode/weight_loader.cuh"

namespace tilepipe::kernels::decode {

enum Role : int {
  kWeightLoader,
  kInputLoader,
  kScheduler,
  kPublisher,
  kFirstMathWarp,
  kFirstEpilogueWarp = kFirstMathWarp + kMathWarps,
};
static_assert((kFirstEpilogueWarp + kEpilogueWarps) * 32 == kThreads);
/// For each thread. The epilogue keeps the 128 that all start with.
inline constexpr int kHelperRegisters = 64;
inline constexpr int kMathRegisters = 160;

/// A parameter's or a map's first use would otherwise wait for memory, behind the weights.
TILEPIPE_DEVICE void prefetch_parameters(const auto& block) {
  const Parameters& parameters = block.parameters;
  constexpr int kLineWords = 16;
  const auto* words = reinterpret_cast<const std::uint32_t*>(&parameters);
  std::uint32_t any = 0;
#pragma unroll
  for (int word = 0; word < offsetof(Parameters, gate_map) / 4; word += kLineWords)
    any ^= words[word];
  // The loads must have a use.
  if (any == 0x9E3779B9) __nanosleep(0);
#pragma unroll 1
  for (int index = 0; index < parameters.schedule.stage_count; ++index) {
    const DecodeStageSchedule& stage = parameters.schedule.stages[index];
    if (stage.kind != StageKind::kGemm) continue;
    if (stage.panels == Panels::kGateAndUp) ptx::prefetch_map(*block.gate_map({.stage = index}));
    ptx::prefetch_map(parameters.maps[parameters.stages[index].maps].weight);
  }
}

/// Each does what it can while the others set up the barriers.
TILEPIPE_DEVICE void run_helper_warp(const auto& block, int warp) {
  const Parameters& parameters = block.parameters;
  const auto await_start = [] {
    __syncwarp();
    ptx::wait_for_cluster();
    ptx::wait_for_earlier_kernels();
  };
  if (warp == kScheduler) {
    AdaptiveTickets source(TicketSource(parameters.rules, parameters.signals, block.worker()));
    const bool draws = block.rank == 0 && block.lane == 0;
    const int ticket = draws ? source.next() : kNoTicket;
    __syncwarp();
    ptx::wait_for_cluster();
    if (block.rank == 0) run_scheduler(block, source, ticket);
  } else if (warp == kWeightLoader) {
    if (ptx::elect_one()) prefetch_first_weights(block);
    await_start();
    run_weight_loader(block);
  } else if (warp == kInputLoader) {
    if (parameters.schedule.stages[0].kind == StageKind::kGemm)
      ptx::prefetch_map(parameters.maps[0].input);
    await_start();
    InputLoader(block).run();
  } else {
    const std::uint64_t start_ns = now_ns();
    prefetch_parameters(block);
    await_start();
    run_publisher(block, start_ns);
  }
}

template <DType kDType, int kTokens, bool kHasExperts, bool kHasFourBits, bool kHasSums>
__global__ __launch_bounds__(kThreads, 1) void decode_kernel(
    const __grid_constant__ ParametersOf<kHasExperts, kHasFourBits> parameters) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
  const Block<kDType, kTokens, kHasExperts, kHasFourBits> block{
      parameters, *reinterpret_cast<SharedStorage<kTokens>*>(shared_bytes),
      static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()), static_cast<int>(threadIdx.x % 32)};

  // Until wait_for_earlier_kernels(), only signal state and prefetch hints touch global memory.
  // This kernel never lets its successor start early, so the signal slot is free by now.
  if (warp >= kFirstMathWarp && ptx::elect_one())
    block.shared.init_share(warp - kFirstMathWarp, block.schedule());
  __syncwarp();
  ptx::arrive_at_cluster();
  if (warp < kFirstMathWarp) {
    ptx::shrink_registers<kHelperRegisters>();
    run_helper_warp(block, warp);
    return;
  }
  ptx::wait_for_cluster();
  ptx::wait_for_earlier_kernels();
  if (warp < kFirstEpilogueWarp) {
    ptx::grow_registers<kMathRegisters>();
    run_math_warp(block, warp - kFirstMathWarp);
  } else {
    // With the 4-bit loop or sums, a rank that all roles share no longer fits in a uniform
    // register.
    auto own = block;
    if constexpr (kHasFourBits || kHasSums) own.rank = ptx::uniform_by_reduction(block.rank);
    run_epilogue_warp<kHasSums>(own, warp - kFirstEpilogueWarp);
  }
}

template <DType kDType, bool kHasExperts, bool kHasFourBits, bool kHasSums>
const void* find_kernel(int tokens) {
  const int width = decode_width(tokens);
  return reinterpret_cast<const void*>(
      width == 8    ? &decode_kernel<kDType, 8, kHasExperts, kHasFourBits, kHasSums>
      : width == 16 ? &decode_kernel<kDType, 16, kHasExperts, kHasFourBits, kHasSums>
      : width == 32
          ? &decode_kernel<kDType, 32, kHasExperts, kHasFourBits, kHasSums>
          : &decode_kernel<kDType, kMaxDecodeTokens, kHasExperts, kHasFourBits, kHasSums>);
}

}  // namespace tilepipe::kernels::decode
