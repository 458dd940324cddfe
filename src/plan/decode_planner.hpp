// Chooses the decode kernel's plans. A stage's tasks are all alike, so a closed formula stands in
// for the cost model.
#pragma once

#include <array>
#include <vector>

#include "plan/decode_schedule.hpp"
#include "plan/machine.hpp"

namespace tilepipe {

/// How many clusters of 1, 2 and 4 blocks can run at once. SMs come in groups that no cluster
/// spans, and those differ from one card to the next.
using Residency = std::array<int, 3>;

/// The shape must fit the kernel. The plan is remembered, and its time leaves out the launch.
TimedPlan choose_decode_plan(const ChainShape& shape, const Machine& machine,
                             const Residency& clusters);

/// Up to `count` different plans worth measuring, choose_decode_plan()'s first.
std::vector<Plan> ranked_decode_plans(const ChainShape& shape, const Machine& machine,
                                      const Residency& clusters, int count);

}  // namespace tilepipe
