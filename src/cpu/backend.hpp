// The CPU back end: the GPU's plans, tickets and signals, on threads.
#pragma once

#include <optional>
#include <string>

#include "core/staging.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe::cpu {

void copy(const Copy& copy);

/// Returns when the launch is done.
void launch(const LaunchRequest& request);

/// Describes a missed deadline, once.
std::optional<std::string> take_missed_deadline();

}  // namespace tilepipe::cpu
