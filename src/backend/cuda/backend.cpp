#include "backend/cuda/backend.hpp"

#include <array>
#include <climits>
#include <mutex>

#include "backend/cuda/decode_launch.hpp"
#include "backend/cuda/hopper_launch.hpp"
#include "backend/cuda/portable_parameters.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/signal_pool.hpp"
#include "backend/cuda/small_launch.hpp"
#include "backend/gpus.hpp"
#include "core/refuse.hpp"
#include "kernels/copy.hpp"
#include "kernels/route.hpp"
#include "plan/adaptive_tickets.hpp"

namespace tilepipe::gpu {
namespace {

/// Code from older PTX lacks the wait, so it must not start early on any GPU.
bool waits_for_earlier_kernels(const cudaFuncAttributes& attributes) {
  return attributes.ptxVersion >= kHopperCapability;
}

/// What the code that a GPU runs for the portable kernel can do. That may be less than the GPU can,
/// if the driver compiled it from older PTX.
struct PortableKernel {
  const void* function = nullptr;
  bool starts_early = false;
  bool has_launch_control = false;
  int shared_bytes = 0;
};

/// What the library keeps for one GPU.
class GpuState {
 public:
  SignalPool signals;

  /// Loads the kernel on its first use. The GPU must be current.
  const PortableKernel& portable_kernel(int ordinal) {
    std::call_once(has_portable_, [&] {
      const RelaxedCapture relaxed;
      const void* function = kernels::portable::chain_kernel();
      cudaFuncAttributes attributes{};
      require(cudaFuncGetAttributes(&attributes, function), "loading the portable kernel");
      int room = 0;
      require(cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
              "loading the portable kernel");
      namespace portable = kernels::portable;
      portable_ = {
          function, waits_for_earlier_kernels(attributes),
          attributes.ptxVersion >= kBlackwellCapability,
          room >= portable::kDeepSharedBytes ? portable::kDeepSharedBytes : portable::kSharedBytes};
      require(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   portable_.shared_bytes),
              "loading the portable kernel");
    });
    return portable_;
  }

  /// Under a caller's green context the answer is for that context, so it is not kept.
  Residency residency(int ordinal) {
    const std::lock_guard lock(residency_mutex_);
    if (residency_.front() != properties(ordinal).sms) residency_ = query_decode_residency(ordinal);
    return residency_;
  }

  /// As portable_kernel().
  bool small_kernels_start_early() {
    std::call_once(has_small_kernels_, [&] {
      const RelaxedCapture relaxed;
      cudaFuncAttributes attributes{};
      require(cudaFuncGetAttributes(&attributes, kernels::route_function()), "loading the sort");
      small_kernels_start_early_ = waits_for_earlier_kernels(attributes);
    });
    return small_kernels_start_early_;
  }

 private:
  std::mutex residency_mutex_;
  Residency residency_ = {};
  std::once_flag has_small_kernels_;
  bool small_kernels_start_early_ = false;
  std::once_flag has_portable_;
  PortableKernel portable_;
};

GpuState& state_of(int ordinal) {
  static auto* const states = new GpuState[count()];  // Never destroyed; see SignalPool.
  return states[ordinal];
}

/// A worker is `worker_blocks` thread blocks.
TicketRules ticket_rules(const auto& request, int worker_blocks, int resident_blocks = INT_MAX,
                         decltype(&make_ticket_rules) make_rules = make_ticket_rules) {
  const Options& options = request.execution.options;
  const int all_sms = properties(request.execution.device.gpu).sms;
  const int sms = allowed_sms(request.execution);
  // A block for each tile would take every SM, so a limit makes the blocks persistent.
  const bool must_persist = options.scheduler == Scheduler::kSingleTile && sms < all_sms;
  return make_rules(
      must_persist ? Scheduler::kDynamic : options.scheduler,
      std::max(1, request.workers.value_or(std::min(sms, resident_blocks)) / worker_blocks),
      request.ticket_count(), request.flag_count());
}

void prepare_signals(const auto& request, auto& parameters) {
  const Execution& execution = request.execution;
  GpuState& state = state_of(execution.device.gpu);
  parameters.timeout_ns = timeout_ns(execution);
  parameters.missed_deadline = request.miss_record;
  parameters.signals =
      state.signals.slot_for(execution.stream, request.is_captured, request.flag_count());
  if (request.epoch) {
    require(kernels::launch_set_epoch(parameters.signals, *request.epoch, execution.stream),
            "setting the epoch");
  }
}

struct ChainGrid {
  std::string_view operation;
  const void* kernel;
  int threads;
  int shared_bytes;
  bool starts_early;
  std::optional<int> cluster_size;
};

void launch_grid(const Launch& request, const TicketRules& rules, const ChainGrid& grid,
                 void** arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{dim3(rules.workers * grid.cluster_size.value_or(1)),
                            dim3(grid.threads),
                            static_cast<std::size_t>(grid.shared_bytes),
                            request.execution.stream,
                            attributes.data(),
                            0};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (rules.scheduler == Scheduler::kStatic) {
    add(cudaLaunchAttributeCooperative).cooperative = 1;
  } else if (grid.starts_early) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  if (const auto& size = grid.cluster_size) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(*size), 1, 1};
  }
  const cudaError_t status = cudaLaunchKernelExC(&config, grid.kernel, arguments);
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    refuse(grid.operation,
           "scheduler is 'static', which needs its {} blocks resident at once, but this stream has "
           "fewer SMs; set max_sms, or use 'dynamic'",
           config.gridDim.x);
  }
  require(status, "launching the chain kernel");
}

void launch_prepared(const LaunchRequest& request, const void* kernel,
                     kernels::hopper::Parameters& parameters, void** arguments) {
  const int cluster_size = request.schedule.cluster_size;
  parameters.rules = ticket_rules(request, cluster_size);
  prepare_signals(request, parameters);
  launch_grid(request, parameters.rules,
              {request.bound.chain.operation, kernel, kernels::hopper::kThreads,
               kernels::hopper::kSharedBytes, true, cluster_size},
              arguments);
}

}  // namespace

kernels::SmallLaunch small_launch(const Execution& execution) {
  return {execution.stream, state_of(execution.device.gpu).small_kernels_start_early()};
}

void launch_hopper(const LaunchRequest& request) {
  prepare_hopper_launch(request, launch_prepared);
}

Residency decode_residency(int ordinal) {
  return state_of(ordinal).residency(ordinal);
}

void launch_decode(const DecodeLaunch& request) {
  const DecodeSchedule& schedule = request.schedule;
  const int clusters = decode_residency(request.execution.device.gpu)[schedule.cluster_shift];
  const auto launch_with = [&]<bool kHasExperts, bool kHasFourBits>() {
    kernels::decode::ParametersOf<kHasExperts, kHasFourBits> parameters{};
    describe_operands(request, parameters);
    if constexpr (kHasFourBits) parameters.four_bits = describe_four_bits(request);
    parameters.rules = ticket_rules(request, schedule.cluster_size,
                                    clusters * schedule.cluster_size, adaptive_rules);
    prepare_signals(request, parameters);
    std::array<void*, 1> arguments{&parameters};
    launch_grid(request, parameters.rules,
                {request.operation, load_decode_kernel(request), kernels::decode::kThreads,
                 kernels::decode::kSharedBytes, true, schedule.cluster_size},
                arguments.data());
  };
  if (request.has_four_bits()) {
    request.experts ? launch_with.operator()<true, true>() : launch_with.operator()<false, true>();
  } else {
    request.experts ? launch_with.operator()<true, false>()
                    : launch_with.operator()<false, false>();
  }
}

void launch_portable(const LaunchRequest& request) {
  const int gpu = request.execution.device.gpu;
  const PortableKernel& kernel = state_of(gpu).portable_kernel(gpu);

  kernels::portable::Parameters parameters{};
  parameters.has_deep_ring = kernel.shared_bytes == kernels::portable::kDeepSharedBytes;
  parameters.rules = ticket_rules(request, 1);
  // Permits need a block for each ticket, which would take every SM in spite of a limit.
  parameters.draws_by_permit = kernel.has_launch_control && !request.workers &&
                               parameters.rules.scheduler == Scheduler::kDynamic &&
                               parameters.rules.workers == properties(gpu).sms;
  if (parameters.draws_by_permit) parameters.rules = rules_for_permits(parameters.rules);
  describe_operands(request, parameters);
  prepare_signals(request, parameters);
  std::array<void*, 1> arguments{&parameters};
  launch_grid(request, parameters.rules,
              {request.bound.chain.operation, kernel.function, kernels::portable::kThreads,
               kernel.shared_bytes, kernel.starts_early, std::nullopt},
              arguments.data());
}

}  // namespace tilepipe::gpu
