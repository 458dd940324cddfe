#include "cuda/backend.hpp"

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "core/refuse.hpp"
#include "cuda/chain_parameters.hpp"
#include "cuda/gpu.hpp"
#include "cuda/portable_parameters.hpp"
#include "cuda/runtime.hpp"
#include "cuda/signal_pool.hpp"
#include "kernels/copy.hpp"
#include "kernels/pointwise.hpp"
#include "kernels/route.hpp"

namespace tilepipe::gpu {
namespace {

using kernels::ChainVariant;

const void* hopper_kernel(Precision precision, DType dtype, ChainVariant variant) {
  if (precision == Precision::kFp8) return kernels::fp8_chain_kernel(variant);
  if (precision == Precision::kMxfp8) return kernels::mxfp8_chain_kernel(variant);
  if (variant >= ChainVariant::kExperts) return kernels::ragged_chain_kernel(dtype, variant);
  return dtype == DType::kBFloat16 ? kernels::bf16_chain_kernel(variant)
                                   : kernels::fp16_chain_kernel(variant);
}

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

  /// The GPU must be current.
  MissedDeadline* deadline_record() {
    std::call_once(has_record_, [&] {
      const RelaxedCapture relaxed;
      void* memory = nullptr;
      require(cudaHostAlloc(&memory, sizeof(MissedDeadline),
                            cudaHostAllocMapped | cudaHostAllocPortable),
              "allocating the deadline record");
      record_ = new (memory) MissedDeadline{};
    });
    return record_;
  }

  /// Null until the GPU's first launch.
  [[nodiscard]] MissedDeadline* used_record() const { return record_; }

  /// Loads the kernel on its first use. The GPU must be current.
  const void* kernel(Precision precision, DType dtype, ChainVariant variant) {
    const void* function = hopper_kernel(precision, dtype, variant);
    if (function == nullptr)
      throw DeviceError("tilepipe: this build has no FP16 kernel: turn TILEPIPE_QUICK_BUILD off");
    auto& flags = is_loaded_[static_cast<int>(precision)][static_cast<int>(dtype)];
    std::call_once(flags[static_cast<int>(variant)], [&] {
      const RelaxedCapture relaxed;
      require(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   kernels::kChainSharedBytes),
              "loading the chain kernel");
    });
    return function;
  }

  /// The same.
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

  /// The same.
  bool route_starts_early() {
    std::call_once(has_route_, [&] {
      const RelaxedCapture relaxed;
      cudaFuncAttributes attributes{};
      require(cudaFuncGetAttributes(&attributes, kernels::route_function()), "loading the sort");
      route_starts_early_ = waits_for_earlier_kernels(attributes);
    });
    return route_starts_early_;
  }

 private:
  std::once_flag has_route_;
  bool route_starts_early_ = false;
  std::once_flag has_portable_;
  PortableKernel portable_;
  std::once_flag has_record_;
  std::atomic<MissedDeadline*> record_ = nullptr;
  std::array<std::array<std::array<std::once_flag, kernels::kChainVariants>, 2>, 3> is_loaded_;
};

GpuState& state_of(int ordinal) {
  static auto* const states = new GpuState[count()];  // Never destroyed; see SignalPool.
  return states[ordinal];
}

ChainVariant variant_for(const LaunchRequest& request) {
  if (request.groups != nullptr) return ChainVariant::kGroups;
  if (request.experts != nullptr) {
    return request.probe ? ChainVariant::kInstrumentedExperts : ChainVariant::kExperts;
  }
  if (request.probe) return ChainVariant::kInstrumented;
  const bool is_short =
      request.schedule.stage_count <= kernels::kShortChain && request.bound.links == nullptr;
  return is_short ? ChainVariant::kShort : ChainVariant::kLong;
}

/// A worker is `worker_blocks` thread blocks.
TicketRules ticket_rules(const LaunchRequest& request, int worker_blocks) {
  const Options& options = request.execution.options;
  const int all_sms = properties(request.execution.device.gpu).sms;
  const int sms = smaller(all_sms, options.max_sms.value_or(all_sms));
  // A block for each tile would take every SM, so a limit makes the blocks persistent.
  const bool must_persist = options.scheduler == Scheduler::kSingleTile && sms < all_sms;
  return make_ticket_rules(must_persist ? Scheduler::kDynamic : options.scheduler,
                           std::max(1, request.workers.value_or(sms) / worker_blocks),
                           request.ticket_count(), request.flag_count());
}

template <typename Parameters>
void prepare_signals(const LaunchRequest& request, Parameters& parameters) {
  const Execution& execution = request.execution;
  GpuState& state = state_of(execution.device.gpu);
  parameters.timeout_ns = timeout_ns(execution.options.timeout_s);
  parameters.missed_deadline = state.deadline_record();
  parameters.signals = state.signals.slot_for(execution.stream, request.flag_count());
  if (request.epoch) {
    require(kernels::launch_set_epoch(parameters.signals, *request.epoch, execution.stream),
            "setting the epoch");
  }
}

struct ChainGrid {
  const void* kernel;
  int threads;
  int shared_bytes;
  bool starts_early;
  std::optional<int> cluster_size;
};

void launch_grid(const LaunchRequest& request, const TicketRules& rules, const ChainGrid& grid,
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
    refuse(request.bound.chain.operation,
           "scheduler is 'static', which needs its {} blocks resident at once, but this stream has "
           "fewer SMs; set max_sms, or use 'dynamic'",
           config.gridDim.x);
  }
  require(status, "launching the chain kernel");
}

template <typename Operands>
void launch_with(const LaunchRequest& request) {
  const int cluster_size = request.schedule.cluster_size;
  GpuState& state = state_of(request.execution.device.gpu);
  const void* kernel =
      state.kernel(request.schedule.precision, request.bound.chain.dtype, variant_for(request));

  kernels::ChainParameters parameters{};
  parameters.rules = ticket_rules(request, cluster_size);
  Operands operands{};
  describe_operands(request, parameters, operands);
  prepare_signals(request, parameters);
  std::array<void*, 2> arguments{&parameters, &operands};
  launch_grid(request, parameters.rules,
              {kernel, kernels::kChainThreads, kernels::kChainSharedBytes, true, cluster_size},
              arguments.data());
}

template <typename Plain, typename Scaled>
void launch_in_precision(const LaunchRequest& request) {
  if (request.schedule.precision == Precision::k16Bit) return launch_with<Plain>(request);
  launch_with<Scaled>(request);
}

}  // namespace

void copy(const Copy& copy, CUstream_st* stream) {
  require(kernels::launch_copy(copy, stream), "copying an operand");
}

void normalize(DType dtype, const RowNorm& norm, CUstream_st* stream) {
  require(kernels::launch_norm(dtype, norm, stream), "launching the norm");
}

void route(const Choices& choices, const ExpertSchedule& schedule, int ordinal,
           CUstream_st* stream) {
  require(kernels::launch_route(choices, schedule, state_of(ordinal).route_starts_early(), stream),
          "sorting tokens by expert");
}

void launch(const LaunchRequest& request) {
  if (request.experts != nullptr)
    return launch_in_precision<kernels::ExpertOperands, kernels::ScaledExpertOperands>(request);
  if (request.groups != nullptr) return launch_with<kernels::GroupOperands>(request);
  if (variant_for(request) == ChainVariant::kShort)
    return launch_in_precision<kernels::ShortOperands, kernels::ScaledShortOperands>(request);
  launch_in_precision<kernels::LongOperands, kernels::ScaledLongOperands>(request);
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
              {kernel.function, kernels::portable::kThreads, kernel.shared_bytes,
               kernel.starts_early, std::nullopt},
              arguments.data());
}

MissedDeadline* deadline_record(int ordinal) {
  return state_of(ordinal).deadline_record();
}

std::optional<std::string> take_missed_deadline() {
  static std::mutex mutex;
  std::optional<std::string> first;
  for (int ordinal = 0; ordinal < count(); ++ordinal) {
    MissedDeadline* record = state_of(ordinal).used_record();
    if (record == nullptr) continue;
    const CurrentDevice current(ordinal);
    require(cudaDeviceSynchronize(), "waiting for the GPU");
    const std::scoped_lock lock(mutex);
    auto report = take_report(*record);
    if (!first) first = std::move(report);
  }
  return first;
}

}  // namespace tilepipe::gpu
