// Fills in the parameters that all kernels share.
#pragma once

#include "kernels/common/parameters.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe::gpu {

inline void describe_launch(const LaunchRequest& request, kernels::LaunchParameters& parameters) {
  parameters.schedule = request.schedule;
  parameters.norm = request.norm;
  parameters.clamp = {request.bound.chain.layer_storage[0].clamp};
  parameters.partials = request.bound.partials;
  parameters.probe = request.probe.value_or(Probe{});
}

inline kernels::ExpertParameters describe_experts(const LaunchRequest& request) {
  const Experts& experts = request.experts->operands;
  return {.schedule = request.experts->schedule,
          .results = request.bound.outputs[1],
          .out = experts.chain.out,
          .choices = experts.choices};
}

}  // namespace tilepipe::gpu
