// The kernels whose PTX is checked: the chain kernel that most calls run, its store warp with
// links, a wait across GPUs, and a stage of a Pipeline.
#include "kernels/hopper/formats/sixteen_bit.cuh"
#include "kernels/hopper/kernel.cuh"
#include "kernels/hopper/operations/linked_chain.cuh"
#include "tilepipe/device/block.cuh"

namespace tilepipe::kernels {

using namespace hopper;

const void* checked_chain_kernel() {
  return reinterpret_cast<const void*>(
      &chain_kernel<Kernel<SixteenBitFormat<DType::kBFloat16>, ChainOperation, false>>);
}

__global__ void linked_store_kernel(const __grid_constant__ Parameters parameters,
                                    const __grid_constant__ LinkedOperands operands) {
  extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
  const Block block{
      parameters, *reinterpret_cast<SharedStorage*>(shared_bytes), 0, 0, {.has_layers = true}};
  run_store_warp(block, LinkedChainOperation(operands));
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
