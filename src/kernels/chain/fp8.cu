#include "kernels/chain/kernel.cuh"

namespace tilepipe::kernels {

const void* fp8_chain_kernel(ChainVariant variant) {
  return quantized_kernel_for<Precision::kFp8>(variant);
}

}  // namespace tilepipe::kernels
