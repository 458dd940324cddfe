#pragma once

#include "kernels/small_launch.hpp"
#include "plan/ragged_schedule.hpp"

namespace tilepipe::kernels {

/// For cudaFuncGetAttributes.
const void* route_function();

/// As route() on the host.
cudaError_t launch_route(const Choices& choices, const ExpertSchedule& schedule,
                         const SmallLaunch& launch);

}  // namespace tilepipe::kernels
