#pragma once

#include "kernels/portable/parameters.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe::gpu {

/// Fills in all but the signals, the ticket rules and the deadline. The request has no links and no
/// quantised weights.
void describe_operands(const LaunchRequest& request, kernels::portable::Parameters& parameters);

}  // namespace tilepipe::gpu
