#include "kernels/chain/kernel.cuh"

namespace tilepipe::kernels {
namespace {

template <DType kDType>
const void* ragged_kernel_for(ChainVariant variant) {
#ifndef TILEPIPE_QUICK_BUILD
  if (variant == ChainVariant::kExperts) return wide_kernel<kDType, ExpertOperands, false>();
#endif
  if (variant != ChainVariant::kGroups) return wide_kernel<kDType, ExpertOperands, true>();
  return wide_kernel<kDType, GroupOperands, true>();
}

}  // namespace

const void* ragged_chain_kernel(DType dtype, ChainVariant variant) {
  if (dtype == DType::kBFloat16) return ragged_kernel_for<DType::kBFloat16>(variant);
#ifdef TILEPIPE_QUICK_BUILD
  return nullptr;
#else
  return ragged_kernel_for<DType::kFloat16>(variant);
#endif
}

}  // namespace tilepipe::kernels
