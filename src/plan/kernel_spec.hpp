// All that the planner knows of a kernel. What was fitted for it lies in the machine file.
#pragma once

#include "plan/machine.hpp"
#include "plan/schedule.hpp"
#include "plan/task_cost.hpp"
#include "plan/workload.hpp"
#include "tilepipe/options.hpp"

namespace tilepipe {

/// Changes one setting that the cost model cannot judge, for the tuner to try.
using Variation = void (*)(StagePlan& stage, const PlanShape& shape);

struct KernelSpec {
  int cluster_size;
  /// The tokens in a swapped plan's tile: the fewest that are worth it, the most, and their step.
  int fewest_tile_tokens;
  int most_tile_tokens;
  int tile_token_step;
  /// Narrow tiles and splits of K serve to fill the SMs, which a few waves do anyway. These are the
  /// most waves that they may make. A split may make more in the last stage.
  double narrow_waves;
  double split_waves;
  double last_split_waves;
  /// For all stages' split-K partials, in even shares. The default leaves only find_flaw()'s limit.
  std::int64_t most_partial_bytes = kMaxLayers * kMaxPartialBytes;
  /// Loads run on through a task's epilogue and into the next stage. Otherwise an SM does one thing
  /// at a time, and each stage is judged alone.
  bool is_warp_specialized;

  TaskCost (*task_cost)(const Machine& machine, const Schedule& schedule, int stage,
                        const LayerShape& layer);
  /// Fills in the kernel's own settings, which follow from the tile's shape.
  void (*fill_settings)(StagePlan& stage, const Plan& layout, const PlanShape& shape,
                        const LayerShape& layer, const Machine& machine);
  std::span<const Variation> variations = {};
};

extern const KernelSpec kHopperSpec;
extern const KernelSpec kPortableSpec;

/// `kernel` is one of the library's own.
inline const KernelSpec& kernel_spec(Kernel kernel) {
  return kernel == Kernel::kPortable ? kPortableSpec : kHopperSpec;
}

}  // namespace tilepipe
