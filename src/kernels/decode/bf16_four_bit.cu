#include "kernels/decode/kernel.cuh"

namespace tilepipe::kernels::decode {
template const void* find_kernel<DType::kBFloat16, false, true>(int tokens);
}
