// The router's steps as kernels of their own.
#pragma once

#include "core/router.hpp"
#include "kernels/small_launch.hpp"
#include "plan/ragged_schedule.hpp"

namespace tilepipe::kernels {

cudaError_t launch_router_step(const LogitProduct& product, const SmallLaunch& launch);
cudaError_t launch_router_step(const ExpertChoice& choice, const SmallLaunch& launch);
cudaError_t launch_router_step(const GatedSum& sum, const SmallLaunch& launch);
cudaError_t launch_router_step(const WeightedSum& sum, const SmallLaunch& launch);

}  // namespace tilepipe::kernels
