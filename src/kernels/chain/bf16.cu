#include "kernels/chain/kernel.cuh"

namespace tilepipe::kernels {

const void* bf16_chain_kernel(ChainVariant variant) {
  return chain_kernel_for<DType::kBFloat16>(variant);
}

}  // namespace tilepipe::kernels
