// Runs the fused step of mlp's backward pass, whose GEMMs are the caller's.
#pragma once

#include "core/activation_gradient.hpp"
#include "tilepipe/operations.hpp"

namespace tilepipe {

/// Throws InvalidArgument unless the matrices have one shape and contiguous rows, and lie apart.
void run_activation_gradient(const ActivationGradient& step, const Execution& execution);

}  // namespace tilepipe
