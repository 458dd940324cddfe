// The CPU back end: the GPU's plans, tickets and signals, on threads. Each function returns when
// its work is done.
#pragma once

#include "backend/actions.hpp"

namespace tilepipe::cpu {

void run(const Action& action);
void copy(const Copy& copy);
void launch(const LaunchRequest& request);
void launch_decode(const DecodeLaunch& request);
void launch_gemv(const ExpertGemv& request);

}  // namespace tilepipe::cpu
