#pragma once

#include "measure/harness.hpp"
#include "tilepipe/tune.hpp"

namespace tilepipe {

/// The public tune(), for a caller that has a shape but no tensors.
TuneReport tune(const BlockSpec& spec, const Execution& execution, double budget_s);

/// The baseline of a benchmark: the fastest of cuBLASLt's algorithms for each of so many GEMMs.
Candidate fastest_cublaslt(Harness& harness, const Options& options, int layer_count);

}  // namespace tilepipe
