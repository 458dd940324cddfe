// Runs a chain whose weights differ in precision, or have to be expanded, part by part.
#pragma once

#include "api/dispatch.hpp"
#include "core/shape.hpp"

namespace tilepipe {

bool is_mixed(const Chain& chain, const Execution& execution);
/// Whether each call dequantises any of its weights first.
bool dequantizes(const Chain& chain, const Execution& execution);
/// That of its first part.
ChainShape planned_shape(const Chain& chain, const Execution& execution);

/// As in dispatch.hpp, for a chain with an output. The route and the overrides are those of the
/// first part.
Route mixed_route(const Chain& chain, const Execution& execution);
std::size_t mixed_workspace_size(const Chain& chain, const Execution& execution);
void run_mixed(const Chain& chain, const Execution& execution, const Overrides& overrides);

}  // namespace tilepipe
