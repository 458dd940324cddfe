#include "kernels/chain/kernel.cuh"

namespace tilepipe::kernels {

const void* fp16_chain_kernel(ChainVariant variant) {
  return chain_kernel_for<DType::kFloat16>(variant);
}

}  // namespace tilepipe::kernels
