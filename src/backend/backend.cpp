#include "backend/backend.hpp"

#include <algorithm>
#include <cstdlib>

#include "backend/cpu/backend.hpp"
#include "backend/cuda/backend.hpp"
#include "core/refuse.hpp"

namespace tilepipe {
namespace {

// The CPU runs Hopper's plans, so that its tests cover them.
constexpr Backend kCpuBackend{.name = "cpu",
                              .kernel = Kernel::kHopper,
                              .launch = cpu::launch,
                              .multiplies_quantized = true,
                              .rivals_cublaslt = true,
                              .has_decode_kernel = true,
                              .needs_first_use_check = false};
constexpr Backend kHopperBackend{.name = "hopper",
                                 .kernel = Kernel::kHopper,
                                 .launch = gpu::launch_hopper,
                                 .multiplies_quantized = true,
                                 .rivals_cublaslt = true,
                                 .has_decode_kernel = true,
                                 .needs_first_use_check = false};
constexpr Backend kPortableBackend{.name = "portable",
                                   .kernel = Kernel::kPortable,
                                   .launch = gpu::launch_portable,
                                   .multiplies_quantized = false,
                                   .rivals_cublaslt = false,
                                   .has_decode_kernel = false,
                                   .needs_first_use_check = true};

}  // namespace

const Backend& backend_of(const Execution& execution) {
  if (execution.device.is_cpu()) return kCpuBackend;
  return backend_of(gpu::properties(execution.device.gpu), execution.options.kernel);
}

const Backend& backend_of(const gpu::Properties& card, Kernel asked) {
  return card.is_hopper() && wanted_kernel(asked) != Kernel::kPortable ? kHopperBackend
                                                                       : kPortableBackend;
}

Kernel wanted_kernel(Kernel asked) {
  static const bool is_set = [] {
    const char* value = std::getenv("TILEPIPE_PORTABLE");  // NOLINT(concurrency-mt-unsafe)
    return value != nullptr && std::string_view(value) == "1";
  }();
  return asked == Kernel::kAuto && is_set ? Kernel::kPortable : asked;
}

bool takes_quantized(const Execution& execution) {
  const Backend& backend = backend_of(execution);
  const Kernel asked = execution.options.kernel;
  return backend.multiplies_quantized &&
         (asked == Kernel::kAuto || asked == Kernel::kDecode || asked == backend.kernel);
}

PlanTarget plan_target(const Execution& execution) {
  const KernelSpec& spec = kernel_spec(backend_of(execution).kernel);
  // The plan does not follow the core count, so that every CPU gives the same bits.
  constexpr int kCpuWorkers = 16;
  if (execution.device.is_cpu()) return {spec, machine_for("CPU"), kCpuWorkers};
  const gpu::Properties& card = gpu::properties(execution.device.gpu);
  return {spec, machine_for(card.name), gpu::allowed_sms(execution)};
}

bool offers_decode(const Execution& execution) {
  const Kernel asked = execution.options.kernel;
  return backend_of(execution).has_decode_kernel && !execution.options.batch_invariant &&
         (asked == Kernel::kAuto || asked == Kernel::kDecode);
}

bool offers_gemv(const Execution& execution) {
  const Options& options = execution.options;
  return offers_decode(execution) && options.kernel == Kernel::kAuto &&
         options.scheduler == Scheduler::kAuto && !options.max_sms;
}

bool decodes_chain(const Execution& execution, DType dtype, const ChainShape& shape) {
  if (!offers_decode(execution) || !fits_decode(shape)) return false;
  if (execution.options.kernel == Kernel::kDecode) return true;
  // Through wgmma, its widening loses to the Hopper kernel.
  const auto is_quick = [&](const LayerShape& layer) {
    return layer.main_loop == MainLoop::k16Bit ||
           (layer.main_loop == MainLoop::kFp8 && shape.tokens <= kMostWarpTokens) ||
           (layer.main_loop == MainLoop::k4Bit && shape.tokens <= kMostFourBitWarpTokens);
  };
  // Hidden activations in FP8 have FP32's range through their scales, which FP16 would lose.
  const auto keeps_range = [&](const LayerShape& layer) {
    return dtype == DType::kBFloat16 || !traits(layer.main_loop).quantizes_activations();
  };
  return std::ranges::all_of(shape.layers(), is_quick) &&
         std::ranges::all_of(shape.layers().subspan(1), keeps_range);
}

bool can_decode(const Experts& experts, const ExpertShape& shape) {
  return experts.chain.dtype == DType::kBFloat16 && !experts.chain.layers()[1].bias &&
         fits_decode(shape);
}

bool decodes_experts(const Execution& execution, const Experts& experts, const ExpertShape& shape,
                     bool is_in_layer) {
  if (!offers_decode(execution) || !can_decode(experts, shape)) return false;
  const std::int64_t tokens = shape.chain.tokens;
  if (execution.options.kernel == Kernel::kDecode || tokens == 1) return true;
  const MainLoop loop = shape.chain.main_loop();
  if (loop == MainLoop::k16Bit || loop != shape.chain.layers()[1].main_loop)
    return is_in_layer && tokens <= plan_target(execution).machine.decode.expert_layer_tokens;
  // In MXFP8's loop, as in the 16-bit one, an Inf in one expert would reach the others' tokens.
  return tokens == 2 && (is_in_layer || loop != MainLoop::kMxfp8);
}

Residency decode_residency(const Execution& execution) {
  const int sms = plan_target(execution).sms;
  Residency clusters{sms, sms, sms};
  if (!execution.device.is_cpu()) clusters = gpu::decode_residency(execution.device.gpu);
  for (int shift = 0; shift < std::ssize(clusters); ++shift)
    clusters[shift] = std::min(clusters[shift], sms >> shift);
  // A partition of the GPU may have no room for larger clusters than pairs.
  if (!execution.device.is_cpu() && sms < gpu::properties(execution.device.gpu).sms)
    clusters.back() = 0;
  return clusters;
}

void require_usable(std::string_view operation, Device device, Kernel asked) {
  if (device.is_cpu()) return;
  const gpu::Properties& card = gpu::properties(device.gpu);
  const int capability = card.compute_capability;
  if (const auto reason = why_too_old(card)) refuse(operation, "{}", *reason);
  if ((asked == Kernel::kHopper || asked == Kernel::kDecode) && !card.is_hopper()) {
    refuse(operation, "kernel is '{}', which needs compute capability 9.0, but {} has {}.{}",
           name(asked), card.name, capability / 10, capability % 10);
  }
}

void run_action(const Action& action, const Execution& execution) {
  execution.device.is_cpu() ? cpu::run(action) : gpu::run(action, execution);
}

}  // namespace tilepipe
