#pragma once

#include "kernels/small_launch.hpp"
#include "tilepipe/options.hpp"

namespace tilepipe::gpu {

/// For the execution's stream. Its GPU must be current.
kernels::SmallLaunch small_launch(const Execution& execution);

}  // namespace tilepipe::gpu
