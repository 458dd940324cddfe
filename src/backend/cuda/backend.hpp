// The GPU back ends. Each function queues work on the call's stream, whose GPU must be current.
#pragma once

#include "backend/actions.hpp"
#include "plan/decode_planner.hpp"

namespace tilepipe::gpu {

void run(const Action& action, const Execution& execution);
void launch_hopper(const LaunchRequest& request);
/// It takes no links and no quantised weights.
void launch_portable(const LaunchRequest& request);
void launch_decode(const DecodeLaunch& request);
void launch_gemv(const ExpertGemv& request, const Execution& execution);
/// With the whole GPU. It need not be current.
Residency decode_residency(int ordinal);

}  // namespace tilepipe::gpu
