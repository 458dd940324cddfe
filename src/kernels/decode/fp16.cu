#include "kernels/decode/kernel.cuh"

namespace tilepipe::kernels::decode {
template const void* find_kernel<DType::kFloat16, false, false>(int tokens);
}
