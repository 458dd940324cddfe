// Chooses plans by the cost model, with no measurement.
#pragma once

#include <vector>

#include "plan/machine.hpp"
#include "plan/plan.hpp"

namespace tilepipe {

/// The plan with the lowest predicted time.
Plan choose_plan(const ChainShape& shape, const Machine& machine, bool pipelined);

/// Up to `count` different plans worth measuring, choose_plan()'s first.
std::vector<Plan> candidate_plans(const ChainShape& shape, const Machine& machine, int count);

}  // namespace tilepipe
