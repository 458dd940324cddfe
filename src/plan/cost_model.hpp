// Predicts a plan's time, well enough to rank plans, in a few microseconds.
#pragma once

#include <limits>

#include "plan/kernel_spec.hpp"

namespace tilepipe {

inline constexpr double kNoLimit = std::numeric_limits<double>::infinity();

/// The time of one launch that runs `layer_count` layers from `first_layer` on.
///
/// It plays the dynamic scheduler on cohorts: clusters that drew tickets of one piece of one stage
/// at the same moment, and so stay in step. Cohorts share DRAM, L2 and power, and none gets further
/// along K than the tiles published by then allow. A launch that plainly takes longer than
/// `give_up_us` is not played, and gets a lower bound.
double predict_us(const KernelSpec& kernel, const Machine& machine, const PlanShape& shape,
                  const Plan& plan, int first_layer, int layer_count, double give_up_us = kNoLimit);

/// Whether cuBLASLt, with the whole GPU, should take under `own_us` and has the same range.
bool prefers_cublaslt(const Machine& machine, DType dtype, const ChainShape& shape, double own_us);

}  // namespace tilepipe
