// What a plan is made for.
#pragma once

#include <variant>

#include "core/experts.hpp"
#include "plan/plan.hpp"

namespace tilepipe {

/// A chain, experts, or the GEMMs of one grouped launch.
using Workload = std::variant<ChainShape, ExpertShape, std::span<const ChainShape>>;

std::optional<std::string> find_flaw(const Plan& plan, const ExpertShape& shape);
std::optional<std::string> find_flaw(const Plan& plan, std::span<const ChainShape> groups);

/// A workload as the planner sees it. Workloads that look alike here share their plans.
struct PlanShape {
  /// What the plan must fit. For experts and groups it is the work on one of their weights.
  ChainShape chain;
  /// Only for those two: the tokens that a weight is expected to meet, and all weights' tiles.
  int tokens_per_weight = 0;
  int token_tiles = 0;

  [[nodiscard]] bool is_ragged() const { return token_tiles != 0; }
  friend bool operator==(const PlanShape&, const PlanShape&) = default;
};

PlanShape plan_shape(const Workload& workload);

}  // namespace tilepipe
