// What the harness needs to know of an operation to check, time, trace and tune it. A new operation
// is one more function that fills in this description.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "measure/random_block.hpp"
#include "measure/reference.hpp"
#include "measure/trace.hpp"
#include "measure/tuner.hpp"
#include "program/prepared_call.hpp"

namespace tilepipe {

struct Operation {
  template <typename Result, typename... Arguments>
  using Function = std::function<Result(const Execution&, Arguments...)>;

  Operands operands;
  /// Timed calls take turns with so many sets of weights. The references are those of the last.
  int weight_sets = 1;
  std::vector<SpotCheck> references = {};

  /// For the hardware's floor: the arithmetic, and the fewest bytes that one call moves.
  double flops = 0;
  double bytes = 0;
  MainLoop main_loop = MainLoop::k16Bit;
  int used_experts = 0;

  Function<void, int, const Overrides&> run = nullptr;
  /// Empty if cuBLASLt cannot multiply these weights.
  Function<void, int, const gpu::CublasLtChoice&> run_cublaslt = nullptr;
  /// It serves any forced plan or choice too.
  Function<std::size_t> workspace_size = nullptr;
  Function<Route> route = nullptr;
  Function<TraceLayout, const Plan&> trace_layout = nullptr;
  /// Whether the weight sets differ in their tasks.
  bool has_varying_tasks = false;
  /// Empty if it cannot be tuned.
  Function<SearchSpace> search_space = nullptr;
};

/// The chains differ only in their weights.
Operation chain_operation(const Operands& operands, const std::vector<Chain>& chains);
Operation chain_operation(const RandomBlock& block, std::int64_t tokens);
Operation experts_operation(ExpertData data);
/// A chain, experts or a layer, as the spec says.
Operation random_operation(Device device, const BlockSpec& spec);
/// One launch of random GEMMs: up to kMaxGroups, each a layer whose sizes are multiples of 8. Its
/// records give each SM's busy time, but no trace.
Operation random_groups(Device device, DType dtype, const std::vector<ChainShape>& shapes);

}  // namespace tilepipe
