// Runs the steps of every call, on one device or several.
#pragma once

#include <string_view>

#include "backend/queues.hpp"
#include "runtime/misses.hpp"

namespace tilepipe {

/// `execution` has the caller's device, which must be current, its stream, and what a missed
/// deadline leads to. `queues` serves the steps that are not on the caller's stream.
void execute(Program& program, const Execution& execution, const MissScope& scope = {},
             Queues* queues = nullptr);

/// One action that waits for nothing. Throws InvalidArgument for a GPU that cannot be used.
void execute(std::string_view operation, const Action& action, const Execution& execution);

}  // namespace tilepipe
