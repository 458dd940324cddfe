// Small kernels that prepare a launch. Both return the launch's status.
#pragma once

#include <cuda_runtime_api.h>

#include "core/passes.hpp"
#include "plan/tickets.hpp"

namespace tilepipe::kernels {

cudaError_t launch_copy(const Copy& copy, cudaStream_t stream);

/// Leaves the slot as a launch with this epoch would, had it used every flag.
cudaError_t launch_set_epoch(const SignalSlot& slot, std::uint32_t epoch, cudaStream_t stream);

}  // namespace tilepipe::kernels
