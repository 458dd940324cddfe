#include "kernels/chain/parameters.hpp"

#ifndef TILEPIPE_QUICK_BUILD
#include "kernels/chain/kernel.cuh"
#endif

namespace tilepipe::kernels {

const void* fp16_chain_kernel([[maybe_unused]] ChainVariant variant) {
#ifdef TILEPIPE_QUICK_BUILD
  return nullptr;
#else
  return chain_kernel_for<DType::kFloat16>(variant);
#endif
}

}  // namespace tilepipe::kernels
