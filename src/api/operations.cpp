#include "tilepipe/operations.hpp"

#include "api/dispatch.hpp"
#include "api/usable_gpu.hpp"
#include "cpu/backend.hpp"
#include "cuda/gpu.hpp"
#include "tilepipe/errors.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/backend.hpp"
#endif

namespace tilepipe {

std::size_t workspace_size(const MlpArguments& arguments, const Execution& execution) {
  return workspace_size(make_chain(arguments), execution);
}

std::size_t workspace_size(const ChainArguments& arguments, const Execution& execution) {
  return workspace_size(make_chain(arguments), execution);
}

void mlp(const MlpArguments& arguments, const Execution& execution) {
  run(make_chain(arguments), execution);
}

void chain(const ChainArguments& arguments, const Execution& execution) {
  run(make_chain(arguments), execution);
}

void check() {
  std::string report;
#if TILEPIPE_HAS_CUDA
  if (const auto miss = gpu::take_missed_deadline()) report = "tilepipe: on the GPU, " + *miss;
#endif
  if (const auto miss = cpu::take_missed_deadline()) {
    report += (report.empty() ? "tilepipe: on the CPU, " : ". On the CPU, ") + *miss;
  }
  if (!report.empty()) throw TimeoutError(report);
}

Device default_device() {
  return gpu::count() > 0 && !why_too_old(gpu::properties(0)) ? Device::cuda(0) : Device::cpu();
}

}  // namespace tilepipe
