#include "api/backends.hpp"

#include <algorithm>

#include "core/refuse.hpp"
#include "cpu/backend.hpp"
#include "cpu/row_norm.hpp"
#include "cuda/gpu.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/backend.hpp"
#endif

namespace tilepipe {

CallScope::CallScope(std::string_view operation, [[maybe_unused]] const Execution& execution,
                     const Overrides& overrides) {
  if (overrides.workers && *overrides.workers < 1) {
    refuse(operation, "workers is {}, but must be at least 1", *overrides.workers);
  }
#if TILEPIPE_HAS_CUDA
  if (!execution.device.is_cpu()) current_.emplace(execution.device.gpu);
#endif
}

void copy(const Copy& copy, const Execution& execution) {
  if (execution.device.is_cpu()) return cpu::copy(copy);
#if TILEPIPE_HAS_CUDA
  gpu::copy(copy, execution.stream);
#endif
}

void normalize(DType dtype, const RowNorm& norm, const Execution& execution) {
  if (execution.device.is_cpu())
    return cpu::normalize(dtype, norm, 0, static_cast<int>(norm.source.rows));
#if TILEPIPE_HAS_CUDA
  gpu::normalize(dtype, norm, execution.stream);
#endif
}

void launch(const LaunchRequest& request) {
  if (request.execution.device.is_cpu()) return cpu::launch(request);
#if TILEPIPE_HAS_CUDA
  gpu::launch(request);
#endif
}

bool takes_quantized(const Execution& execution) {
  const Kernel kernel = execution.options.kernel;
  return (kernel == Kernel::kAuto || kernel == Kernel::kHopper) &&
         (execution.device.is_cpu() || gpu::properties(execution.device.gpu).is_hopper());
}

int planned_sms(const Execution& execution) {
  // The plan does not follow the core count, so that every CPU gives the same bits.
  constexpr int kCpuWorkers = 16;
  if (execution.device.is_cpu()) return kCpuWorkers;
  const int sms = gpu::properties(execution.device.gpu).sms;
  return std::min(sms, execution.options.max_sms.value_or(sms));
}

}  // namespace tilepipe
