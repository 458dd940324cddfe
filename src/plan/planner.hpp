// Chooses plans by the cost model, with no measurement.
#pragma once

#include <vector>

#include "plan/kernel_spec.hpp"

namespace tilepipe {

/// Where a plan is to run.
struct PlanTarget {
  const KernelSpec& kernel;
  const Machine& machine;
  int sms;  ///< Those that the launch may use.
};

struct Constraints {
  /// Otherwise each stage is a launch of its own.
  bool pipelined = true;
  /// A row is added up in the same order at every token count.
  bool batch_invariant = false;

  friend bool operator==(const Constraints&, const Constraints&) = default;
};

/// The plan with the lowest predicted time. It is remembered, so a repeated call is quick.
TimedPlan choose_timed_plan(const Workload& workload, const PlanTarget& target,
                            const Constraints& constraints = {});
inline Plan choose_plan(const Workload& workload, const PlanTarget& target,
                        const Constraints& constraints = {}) {
  return choose_timed_plan(workload, target, constraints).plan;
}

/// Up to `count` different plans worth measuring, choose_plan()'s first.
std::vector<Plan> ranked_plans(const Workload& workload, const PlanTarget& target, int count,
                               const Constraints& constraints = {});

}  // namespace tilepipe
