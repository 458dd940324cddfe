// Routes a validated chain to a back end. The public API, the tuner and the bindings all call this.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/chain.hpp"
#include "plan/plan.hpp"
#include "plan/probe.hpp"

namespace tilepipe {

/// What tools and tests may force on a call.
struct Overrides {
  std::optional<Plan> plan = std::nullopt;
  std::optional<Probe> probe = std::nullopt;
  /// Thread blocks or threads to start, even beyond what can be resident.
  std::optional<int> workers = std::nullopt;
  /// Moves the signal state to this epoch before the call.
  std::optional<std::uint32_t> epoch = std::nullopt;
};

/// How a call runs.
struct Route {
  std::string_view backend;  ///< "cpu", "hopper", "portable" or "cublaslt".
  std::optional<Plan> plan = std::nullopt;
  bool tuned = false;
};

Route route_of(const Chain& chain, const Execution& execution);
std::size_t workspace_size(const Chain& chain, const Execution& execution);
void run(const Chain& chain, const Execution& execution, const Overrides& overrides = {});

}  // namespace tilepipe
