#include "kernels/decode/kernel.cuh"

template const void* tilepipe::kernels::decode::find_kernel<tilepipe::DType::kBFloat16, true>(
    int tokens);
