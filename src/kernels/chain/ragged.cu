#include "kernels/chain/kernel.cuh"

namespace tilepipe::kernels {
namespace {

template <DType kDType>
const void* ragged_kernel_for(ChainVariant variant) {
  if (variant == ChainVariant::kExperts) {
    return wide_kernel<kDType, ExpertOperands, false>();
  }
  if (variant == ChainVariant::kInstrumentedExperts) {
    return wide_kernel<kDType, ExpertOperands, true>();
  }
  return wide_kernel<kDType, GroupOperands, true>();
}

}  // namespace

const void* ragged_chain_kernel(DType dtype, ChainVariant variant) {
  return dtype == DType::kBFloat16 ? ragged_kernel_for<DType::kBFloat16>(variant)
                                   : ragged_kernel_for<DType::kFloat16>(variant);
}

}  // namespace tilepipe::kernels
