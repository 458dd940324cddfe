// Predicts a plan's time, well enough to rank plans, in a few microseconds.
#pragma once

#include "plan/machine.hpp"
#include "plan/plan.hpp"

namespace tilepipe {

/// The time of one launch that runs `layer_count` layers from `first_layer` on.
///
/// It plays the dynamic scheduler on cohorts: clusters that drew tickets of one piece of one stage
/// at the same moment, and so stay in step. Cohorts share DRAM, L2 and power, and none gets further
/// along K than the tiles published by then allow.
double predict_us(const Machine& machine, const ChainShape& shape, const Plan& plan,
                  int first_layer, int layer_count);

}  // namespace tilepipe
