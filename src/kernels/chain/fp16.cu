#include "kernels/chain/kernel.cuh"

namespace tilepipe::kernels {

const void* fp16_chain_kernel([[maybe_unused]] ChainVariant variant) {
#ifdef TILEPIPE_NO_FP16_KERNELS
  return nullptr;
#else
  return chain_kernel_for<DType::kFloat16>(variant);
#endif
}

}  // namespace tilepipe::kernels
