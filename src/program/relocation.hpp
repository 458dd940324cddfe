// Lets a call be lowered before it has a workspace, and then run with any.
#pragma once

#include <cstddef>

#include "backend/actions.hpp"

namespace tilepipe {

/// An address that no processor maps, so that a pointer which was not relocated faults at once.
void* no_workspace();

/// Moves all that the steps of a PreparedCall keep in a workspace of `bytes` to another.
void relocate(Program& program, const void* from, void* to, std::size_t bytes);

}  // namespace tilepipe
