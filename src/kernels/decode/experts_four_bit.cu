#include "kernels/decode/kernel.cuh"

namespace tilepipe::kernels::decode {
template const void* find_kernel<DType::kBFloat16, true, true>(int tokens);
}
