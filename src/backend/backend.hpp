// The one interface to what runs a call, and the one place that picks it.
#pragma once

#include <string_view>

#include "backend/actions.hpp"
#include "backend/gpus.hpp"
#include "plan/decode_planner.hpp"
#include "plan/planner.hpp"

namespace tilepipe {

/// What runs a plan's launches. A new kernel is one more of these.
struct Backend {
  std::string_view name;
  /// Its name among the options, in the tuning cache and to the planner.
  Kernel kernel;
  void (*launch)(const LaunchRequest& request);
  /// Other back ends get quantised weights expanded.
  bool multiplies_quantized;
  /// Dense blocks take it by default. Otherwise they take cuBLASLt.
  bool rivals_cublaslt;
  /// Calls with few tokens take the decode kernel instead, by default.
  bool has_decode_kernel;
  /// It serves GPUs on which it has never been tested, so its first launch on each is checked.
  bool needs_first_use_check;
};

/// Throws InvalidArgument for a GPU that is not there.
const Backend& backend_of(const Execution& execution);
const Backend& backend_of(const gpu::Properties& card, Kernel asked);

/// The kernel as asked, except that TILEPIPE_PORTABLE=1 turns kAuto into kPortable.
Kernel wanted_kernel(Kernel asked);

/// Whether the call's route multiplies quantised weights as they are.
bool takes_quantized(const Execution& execution);

/// The kernel, machine and SMs that the call's plans are made for.
PlanTarget plan_target(const Execution& execution);

/// Whether the call's options and device let the decode kernel take a shape that fits it.
bool offers_decode(const Execution& execution);
/// The same for the GEMV kernel, which has no scheduler and no limit on SMs.
bool offers_gemv(const Execution& execution);
/// Whether it is the choice for this chain, unless a tuning found better.
bool decodes_chain(const Execution& execution, DType dtype, const ChainShape& shape);
/// The same for experts. It puts their weights in the sum on the hidden values, which only BF16 has
/// the range for, and which leaves no place for a bias of `down`.
bool can_decode(const Experts& experts, const ExpertShape& shape);
bool decodes_experts(const Execution& execution, const Experts& experts, const ExpertShape& shape,
                     bool is_in_layer = false);
/// The clusters that the call's decode plans are made for.
Residency decode_residency(const Execution& execution);

/// Throws InvalidArgument for a GPU that is not there, or cannot run the kernel that is named.
void require_usable(std::string_view operation, Device device, Kernel asked = Kernel::kAuto);

/// Queues the action on a GPU, which must be current. On the CPU it returns when done.
void run_action(const Action& action, const Execution& execution);

}  // namespace tilepipe
