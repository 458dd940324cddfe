#pragma once

#include <string_view>

#include "plan/plan.hpp"

namespace tilepipe {

/// The untuned plan for that kernel on a GPU of this name, remembered so that a repeated call is
/// quick.
Plan cached_plan(ChainShape shape, std::string_view gpu_name, int sms, bool pipelined,
                 Kernel kernel = Kernel::kHopper);

}  // namespace tilepipe
