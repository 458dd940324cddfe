// Plans for the portable kernel. It runs any plan without links, but has no clusters and only four
// tile shapes, so the cost model does not describe it.
#pragma once

#include <vector>

#include "plan/plan.hpp"

namespace tilepipe {

Plan choose_portable_plan(const ChainShape& shape, int sms);

/// Up to `count` different plans worth measuring, choose_portable_plan()'s first.
std::vector<Plan> portable_candidates(const ChainShape& shape, int sms, int count);

/// A plan for experts or groups, with the same tiles and the portable kernel's settings.
Plan made_portable(Plan plan);
/// Leaves out those that then repeat.
std::vector<Plan> made_portable(const std::vector<Plan>& plans);

}  // namespace tilepipe
