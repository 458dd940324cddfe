#pragma once

#include <cuda_runtime_api.h>

#include "plan/ragged_schedule.hpp"

namespace tilepipe::kernels {

/// For cudaFuncGetAttributes.
const void* route_function();

/// As route() on the host. Only code from PTX for sm_90 or later may start early.
cudaError_t launch_route(const Choices& choices, const ExpertSchedule& schedule, bool starts_early,
                         cudaStream_t stream);

}  // namespace tilepipe::kernels
