// Predicts a call of ParallelMoe in which tokens choose their experts evenly. All devices then do
// the same at the same time, so the call is a sum of phases.
#pragma once

#include "core/experts.hpp"
#include "sim/call.hpp"

namespace tilepipe::sim {

enum class Exchange : std::uint8_t {
  kNeededRows,  ///< ParallelMoe: a row goes to the ranks that hold one of its experts.
  kAllRows,     ///< NCCL's all-gather and reduce-scatter.
};

struct ExpertPhases {
  double dispatch_us = 0;
  double experts_us = 0;
  double combine_us = 0;

  [[nodiscard]] double latency_us() const { return dispatch_us + experts_us + combine_us; }
  [[nodiscard]] Timeline timeline(int devices) const;
};

/// `shape` has the tokens and the experts of all devices. Each GPU is a rank with an equal share.
ExpertPhases play_experts(const Conditions& conditions, const ExpertShape& shape,
                          Exchange exchange);

}  // namespace tilepipe::sim
