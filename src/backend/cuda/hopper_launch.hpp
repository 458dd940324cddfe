// Turns a launch request into one of the Hopper kernels and its parameters.
#pragma once

#include "kernels/hopper/parameters.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe::gpu {

/// `parameters` lacks only the signals, the ticket rules and the deadline. `arguments` point to it
/// and to the operands, for cudaLaunchKernelExC.
using HopperLauncher = void (*)(const LaunchRequest& request, const void* kernel,
                                kernels::hopper::Parameters& parameters, void** arguments);

/// Loads the kernel and hands it to `launch`. The request's GPU must be current.
void prepare_hopper_launch(const LaunchRequest& request, HopperLauncher launch);

}  // namespace tilepipe::gpu
