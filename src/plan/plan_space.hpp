// The plans that the planner chooses among. The bounds leave out what the cost model would
// misjudge.
#pragma once

#include <vector>

#include "plan/planner.hpp"

namespace tilepipe {

struct PlanSpace {
  const PlanShape& shape;
  const KernelSpec& kernel;
  const Machine& machine;  ///< With the SMs that the launch may use.
  Constraints constraints;
  /// The plans will be measured, so those that only a measurement can judge belong too.
  bool is_for_tuning;

  /// The choices that hold for all stages: plans whose stages are yet to be filled in.
  [[nodiscard]] std::vector<Plan> layouts() const;
  /// The tilings for one layer of such a plan. The first has no split.
  [[nodiscard]] std::vector<StagePlan> stages(const Plan& layout, int index) const;
  /// The same plan with one setting changed that the cost model cannot judge. Some may have flaws.
  [[nodiscard]] std::vector<Plan> variants(const Plan& plan) const;
};

}  // namespace tilepipe
