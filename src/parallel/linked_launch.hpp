// Runs a fused step on either back end.
#pragma once

#include <cstddef>

#include "api/dispatch.hpp"
#include "plan/links.hpp"

namespace tilepipe {

struct LinkedLaunch {
  /// Only its operation, number format and layers count. Weights have aligned rows.
  Chain chain;
  ChainShape shape;  ///< From shape_of(plan, step, tokens), with at least one token.
  Links links;
  /// The first stage's inlet has 16 bits and no flags, and is quantised first.
  bool has_row_pass = false;
};

/// Serves any smaller token count too.
std::size_t linked_workspace_size(const ChainShape& shape, bool has_row_pass);

/// The plan that run_linked() takes unless one is forced.
Plan linked_plan(const ChainShape& shape, const Execution& execution);

/// `execution.options.max_sms` must not exceed the SMs of its stream. A GPU must be current and a
/// Hopper. On the CPU this returns when done.
void run_linked(LinkedLaunch launch, const Execution& execution, const Overrides& overrides = {});

}  // namespace tilepipe
