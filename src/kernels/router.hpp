// The router's steps as kernels of their own.
#pragma once

#include <cuda_runtime_api.h>

#include "core/router.hpp"

namespace tilepipe::kernels {

cudaError_t launch_router_step(const LogitProduct& product, cudaStream_t stream);
cudaError_t launch_router_step(const ExpertChoice& choice, cudaStream_t stream);
cudaError_t launch_router_step(const GatedSum& sum, cudaStream_t stream);

}  // namespace tilepipe::kernels
