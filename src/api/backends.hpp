// One step of a call on whichever back end its tensors lie.
#pragma once

#include <optional>

#include "api/dispatch.hpp"
#include "core/staging.hpp"
#include "plan/launch_request.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/runtime.hpp"
#endif

namespace tilepipe {

/// Makes the call's GPU current, if it has one.
class CallScope {
 public:
  /// Throws InvalidArgument for overrides that no call accepts.
  CallScope(std::string_view operation, const Execution& execution, const Overrides& overrides);

 private:
#if TILEPIPE_HAS_CUDA
  std::optional<gpu::CurrentDevice> current_;
#endif
};

void copy(const Copy& copy, const Execution& execution);
/// A pass over all rows, apart from any launch.
void normalize(DType dtype, const RowNorm& norm, const Execution& execution);
void launch(const LaunchRequest& request);

/// Whether the call's plans, if it runs any, go to the portable kernel.
bool runs_portable(const Execution& execution);
/// What runs them: "cpu", "hopper" or "portable".
std::string_view own_backend(const Execution& execution);
/// Throws InvalidArgument if the call's GPU cannot run that kernel, or the one that it names.
void require_own_kernel(std::string_view operation, const Execution& execution);

/// Whether the call's route multiplies quantised weights as they are. Any other gets them expanded.
bool takes_quantized(const Execution& execution);

/// The SMs that the call's plan is made for.
int planned_sms(const Execution& execution);

}  // namespace tilepipe
