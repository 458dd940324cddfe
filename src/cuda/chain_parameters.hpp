// Turns a launch request into the chain kernel's parameters.
#pragma once

#include "kernels/chain/parameters.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe::gpu {

/// Fills in all that follows from the request alone: not the signals, tickets or deadline record.
void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::LongOperands& operands);
void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::ShortOperands& operands);
void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::ExpertOperands& operands);
void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::GroupOperands& operands);

void describe_scales(const LaunchRequest& request, kernels::ScaleSource& gate,
                     std::span<kernels::StageScales> stages);

template <typename Base, int kStages>
void describe_operands(const LaunchRequest& request, kernels::ChainParameters& parameters,
                       kernels::WithScales<Base, kStages>& operands) {
  describe_operands(request, parameters, static_cast<Base&>(operands));
  describe_scales(request, operands.gate_scales, operands.scales);
  operands.dtype = request.bound.chain.dtype;
}

}  // namespace tilepipe::gpu
