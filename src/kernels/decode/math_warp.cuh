// The role of the eight warps that multiply. Weights take the 64-row side of the instruction.
#pragma once

#include "kernels/decode/four_bit.cuh"
#include "kernels/decode/fp8_mma.cuh"
#include "kernels/decode/fp8_wgmma.cuh"

namespace tilepipe::kernels::decode {

/// Adds the task's product to `acc`, for weights that wgmma reads from the ring as they are.
template <typename Block>
TILEPIPE_DEVICE void multiply_16_bit(RingReader<Block>& ring, int steps, float* acc) {
  ptx::pin<Block::kTokens / 2>(acc);
#pragma unroll 1
  do {
    ptx::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < kBoxSlices; ++slice) {
      ptx::wgmma<Block::kDType, Block::kTokens, false>(acc, ring.weight_slice(slice),
                                                       ring.token_slice(slice), 1);
    }
    ptx::wgmma_commit();
    ring.advance(--steps > 0);
  } while (steps > 0);
  ptx::wgmma_wait<0>();
  ptx::pin<Block::kTokens / 2>(acc);
}

template <typename Block>
TILEPIPE_DEVICE void multiply(const Block& block, RingReader<Block>& ring, const Task& work,
                              int warp, TaskRecord* record, float* acc) {
  const Parameters& parameters = block.parameters;
  const DecodeStageSchedule& stage = block.schedule().stages[work.stage];
  ring.start_task(stage);
  const auto await_first_step = [&] {
    ring.wait();
    mark(record, &TaskRecord::first_data_ns);
  };
  const RowOperands& up = parameters.stages[work.stage].rows;
  if (up.scales == nullptr) {
    await_first_step();
    return multiply_16_bit(ring, work.k_end, acc);
  }

  if constexpr (Block::kHasFourBits) {
    if (block.has_four_bits(work))
      return FourBitProduct(block, ring, work, warp).run(await_first_step, acc);
  }

  ScaleFetcher scales(block, work, warp);
  await_first_step();
  const auto multiply_as = [&]<Fp8Format kFormat>() {
    if (up.scale_type == ScaleType::kE8M0) {
      multiply_by_warpgroup<kFormat, ScaleType::kE8M0>(ring, scales, work.k_end, warp, block.lane,
                                                       acc);
    } else if constexpr (Block::kTokens > kMostWarpTokens) {
      multiply_by_warpgroup<kFormat, ScaleType::kFloat32>(ring, scales, work.k_end, warp,
                                                          block.lane, acc);
    } else if (warp % 4 * kWarpRows < stage.panel_rows) {
      multiply_by_warp<kFormat>(block, ring, work, scales, warp, acc);
    } else {
      ring.pass_over(work.k_end);
    }
  };
  if (up.format == Fp8Format::kE4M3) {
    multiply_as.template operator()<Fp8Format::kE4M3>();
  } else {
    multiply_as.template operator()<Fp8Format::kE5M2>();
  }
}

/// Sends each pair of tokens to the block that finishes it. A thread has two rows, eight apart, of
/// every fourth pair. Each warp's rows are in an order of its own, which spares the reader bank
/// conflicts.
template <typename Block>
TILEPIPE_DEVICE void send_partials(const Block& block, int warp, const float* acc) {
  const DecodeSchedule& schedule = block.schedule();
  const int first_pair = block.lane % 4;
  // A cluster has four blocks at most, so all of a thread's pairs go to the same one.
  const int owner = first_pair & (schedule.cluster_size - 1);
  std::uint8_t* place = block.shared.partials + block.rank * block.sender_bytes() +
                        (first_pair >> schedule.cluster_shift) * kPairBytes +
                        (warp * 8 + (block.lane / 4 ^ warp % 4)) * sizeof(float4);
  const std::uint32_t target = ptx::address_in(owner, place);
  const std::uint32_t barrier = ptx::address_in(owner, &block.shared.partials_filled);
  const int step = 4 * kPairBytes >> schedule.cluster_shift;
  const auto exists = [&](int i) { return 2 * (4 * i + first_pair) < schedule.tokens; };
  // The network between SMs is slow, so a block's own share stays off it.
#pragma unroll
  for (int i = 0; i < Block::kTokens / 8; ++i)
    ptx::send_four(target + i * step, acc + 4 * i, barrier, owner != block.rank && exists(i));
#pragma unroll
  for (int i = 0; i < Block::kTokens / 8; ++i) {
    if (owner == block.rank)
      *reinterpret_cast<float4*>(place + i * step) = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2],
                                                      acc[4 * i + 3]};
  }
  __syncwarp();
  block.shared.partials_filled.arrive_if(block.lane == 0);
}

template <typename Block>
TILEPIPE_DEVICE void run_math_warp(const Block& block, int warp) {
  RingReader ring(block, warp / 4);
  std::uint32_t tiles = 0;
  block.for_each_task([&](const Assignment& next) {
    block.release(next);
    if (next.task.kind != StageKind::kGemm) return;
    TaskRecord* record = warp == 0 ? block.record(next.ticket) : nullptr;
    mark(record, &TaskRecord::taken_ns);
    // Warps w and w + 4 share an issue port. Where they widen, the second warpgroup takes its rows
    // in reverse, so that a narrow tile's busy warps have a port each.
    const bool widens = block.parameters.stages[next.task.stage].rows.scales != nullptr;
    const int place = widens && warp >= 4 ? warp ^ 3 : warp;
    float acc[Block::kTokens / 2] = {};
    if (next.task.k_end > 0) multiply(block, ring, next.task, place, record, acc);
    mark(record, &TaskRecord::multiplied_ns);
    if (block.is_poisoned()) [[unlikely]] {
#pragma unroll
      for (float& value : acc) value = poison();
    }
    block.shared.partials_released.wait(tiles++ - 1);
    send_partials(block, place, acc);
  });
  // The block must outlast the others' arrivals at it.
  block.shared.partials_released.wait(tiles - 1);
}

}  // namespace tilepipe::kernels::decode
