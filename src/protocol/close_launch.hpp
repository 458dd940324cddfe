#pragma once

#include <cuda_runtime_api.h>

#include "protocol/close_run.hpp"

namespace tilepipe::protocol {

/// Closes a run on the GPU, with a thread for each stage. With `traps`, a bad run is a CUDA
/// error. Returns the launch's status.
cudaError_t launch_close(const PlacedStage* stages, int count, RunFault* fault, bool traps,
                         cudaStream_t stream);

}  // namespace tilepipe::protocol
