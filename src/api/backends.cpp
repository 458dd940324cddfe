#include "api/backends.hpp"

#include <algorithm>

#include "api/portable_check.hpp"
#include "api/usable_gpu.hpp"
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
  // A parallel block has settled on the Hopper kernel when it was built.
  if (request.bound.links != nullptr || !runs_portable(request.execution))
    return gpu::launch(request);
  require_right_portable_kernel(request.execution.device.gpu);
  gpu::launch_portable(request);
#endif
}

bool runs_portable(const Execution& execution) {
  return !execution.device.is_cpu() &&
         gpu::own_kernel(gpu::properties(execution.device.gpu), execution.options.kernel) ==
             Kernel::kPortable;
}

std::string_view own_backend(const Execution& execution) {
  if (execution.device.is_cpu()) return "cpu";
  return name(runs_portable(execution) ? Kernel::kPortable : Kernel::kHopper);
}

void require_own_kernel(std::string_view operation, const Execution& execution) {
  if (execution.device.is_cpu()) return;
  const gpu::Properties& card = usable_gpu(operation, execution.device);
  const int capability = card.compute_capability;
  if (execution.options.kernel == Kernel::kHopper && !card.is_hopper()) {
    refuse(operation, "kernel is 'hopper', which needs compute capability 9.0, but {} has {}.{}",
           card.name, capability / 10, capability % 10);
  }
}

bool takes_quantized(const Execution& execution) {
  const Kernel kernel = execution.options.kernel;
  return (kernel == Kernel::kAuto || kernel == Kernel::kHopper) && !runs_portable(execution);
}

int planned_sms(const Execution& execution) {
  // The plan does not follow the core count, so that every CPU gives the same bits.
  constexpr int kCpuWorkers = 16;
  if (execution.device.is_cpu()) return kCpuWorkers;
  const int sms = gpu::properties(execution.device.gpu).sms;
  return std::min(sms, execution.options.max_sms.value_or(sms));
}

}  // namespace tilepipe
