#include "kernels/chain/kernel.cuh"

namespace tilepipe::kernels {

const void* mxfp8_chain_kernel(ChainVariant variant) {
  return quantized_kernel_for<Precision::kMxfp8>(variant);
}

}  // namespace tilepipe::kernels
