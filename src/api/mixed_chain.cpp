#include "api/mixed_chain.hpp"

#include <algorithm>

#include "api/backends.hpp"
#include "core/chain_parts.hpp"

namespace tilepipe {
namespace {

/// The parts take turns in what their weights and activations leave of the workspace.
struct PreparedParts {
  PreparedParts(const Chain& chain, const Execution& execution, void* workspace)
      : arena(workspace), parts(cut_into_parts(chain, takes_quantized(execution), arena)) {}

  [[nodiscard]] std::size_t bytes_needed(const Execution& execution) const {
    std::size_t bytes = 0;
    for (const Chain& part : parts.chains) bytes = std::max(bytes, workspace_size(part, execution));
    return arena.bytes_needed() + bytes;
  }

  Arena arena;
  ChainParts parts;
};

}  // namespace

bool is_mixed(const Chain& chain, const Execution& execution) {
  const auto is_quantized = [](const Layer& layer) { return layer.scales || layer.gate_scales; };
  return std::ranges::any_of(chain.layers(), is_quantized) &&
         !is_one_part(chain, takes_quantized(execution));
}

bool dequantizes(const Chain& chain, const Execution& execution) {
  return !PreparedParts(chain, execution, nullptr).parts.expansions.empty();
}

ChainShape planned_shape(const Chain& chain, const Execution& execution) {
  return shape_of(PreparedParts(chain, execution, nullptr).parts.chains.front());
}

Route mixed_route(const Chain& chain, const Execution& execution) {
  return route_of(PreparedParts(chain, execution, nullptr).parts.chains.front(), execution);
}

std::size_t mixed_workspace_size(const Chain& chain, const Execution& execution) {
  return PreparedParts(chain, execution, nullptr).bytes_needed(execution);
}

void run_mixed(const Chain& chain, const Execution& execution, const Overrides& overrides) {
  const Workspace& whole = execution.workspace;
  const PreparedParts call(chain, execution, whole.data);
  const auto& [expansions, chains] = call.parts;
  // A part that was tuned after the workspace was sized does without its winner.
  Execution untuned = execution;
  if (takes_quantized(execution)) untuned.options.kernel = Kernel::kHopper;
  const std::size_t bytes =
      std::max(call.bytes_needed(untuned), std::min(call.bytes_needed(execution), whole.bytes));
  validate_workspace(chain, whole, bytes);

  const std::size_t taken = call.arena.bytes_needed();
  Execution rest = execution;
  rest.workspace = {static_cast<std::byte*>(whole.data) + taken, bytes - taken};
  for (const DequantizeArguments& each : expansions) dequantize(each, execution);
  run(chains.front(), rest, overrides);
  for (const Chain& part : std::span(chains).subspan(1)) run(part, rest);
}

}  // namespace tilepipe
