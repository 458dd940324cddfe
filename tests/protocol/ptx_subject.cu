// The kernels whose PTX is checked: the chain kernel that most calls run, its store warp with
// links, a wait across GPUs, and a stage of a Pipeline.
#include "kernels/chain/kernel.cuh"
#include "tilepipe/device/block.cuh"

namespace tilepipe::kernels {

const void* checked_chain_kernel() {
  return wide_kernel<DType::kBFloat16, ShortOperands, false>();
}

__global__ void linked_store_kernel(const __grid_constant__ ChainParameters parameters,
                                    const __grid_constant__ LongOperands operands) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  Block block{parameters, *reinterpret_cast<SharedStorage*>(shared_bytes), 0, 0, Form::kChain,
              false};
  block.attach(operands);
  run_store_warp(block);
}

__global__ void system_scope_kernel(Deadline deadline, std::uint32_t* flags) {
  if (await<Scope::kSystem>(deadline, flags[0]) != WaitResult::kReady) return;
  publish<Scope::kSystem>(flags[1], deadline.epoch);
}

__global__ void pipeline_stage_kernel(StageHandle stage, float* values) {
  const int tile = block_take_tile(stage);
  if (tile == kNoTile) return;
  values[tile] = __sinf(values[tile]);
  block_finish_tile(stage, tile);
}

}  // namespace tilepipe::kernels
