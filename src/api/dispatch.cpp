#include "api/dispatch.hpp"

#include <algorithm>

#include "api/backends.hpp"
#include "api/mixed_chain.hpp"
#include "api/plan_cache.hpp"
#include "api/usable_gpu.hpp"
#include "core/refuse.hpp"
#include "core/view.hpp"
#include "cuda/gpu.hpp"
#include "tune/cache.hpp"

#if TILEPIPE_HAS_CUDA
#include "cuda/backend.hpp"
#endif

namespace tilepipe {
namespace {

struct Choice {
  Tuned way;
  bool tuned = false;
};

/// Only our kernels have schedulers, so naming one asks for them too.
bool needs_own_kernel(const Options& options) {
  const Kernel kernel = gpu::wanted_kernel(options.kernel);
  return kernel == Kernel::kAuto ? options.scheduler != Scheduler::kAuto
                                 : kernel != Kernel::kCublasLt;
}

/// Whether the call takes cuBLASLt at any token count that has not been tuned.
bool defaults_to_cublaslt(const Execution& execution) {
  if (execution.device.is_cpu()) return false;
  return execution.options.kernel == Kernel::kCublasLt ||
         (!needs_own_kernel(execution.options) && runs_portable(execution));
}

Choice choose_for_gpu(const Chain& chain, const ChainShape& shape, const Execution& execution) {
  const Options& options = execution.options;
  const gpu::Properties& card = usable_gpu(chain.operation, execution.device);
  if (needs_own_kernel(options)) require_own_kernel(chain.operation, execution);
  const int sms = planned_sms(execution);

  // A winner was measured pipelined and on the whole GPU.
  if (options.pipelined && sms == card.sms) {
    const std::optional<Tuned> winner = find_tuned(card, chain.dtype, shape, options.kernel);
    if (winner && (std::holds_alternative<Plan>(*winner) ? options.kernel != Kernel::kCublasLt
                                                         : !needs_own_kernel(options))) {
      return {*winner, true};
    }
  }
  if (defaults_to_cublaslt(execution)) return {gpu::CublasLtChoice{}};
  return {
      cached_plan(shape, card.name, sms, options.pipelined, gpu::own_kernel(card, options.kernel))};
}

Choice choose(const Chain& chain, const Execution& execution) {
  const ChainShape shape = shape_of(chain);
  if (!execution.device.is_cpu()) return choose_for_gpu(chain, shape, execution);
  return {cached_plan(shape, "CPU", planned_sms(execution), execution.options.pipelined)};
}

/// A call, its way of running, and where everything lies in the workspace.
class PreparedCall {
 public:
  PreparedCall(const Chain& chain, const Execution& execution, void* workspace,
               const std::optional<Plan>& forced)
      : arena_(workspace),
        staged_(stage_operands(chain, arena_)),
        choice_(forced ? Choice{*forced} : choose(staged_.chain, execution)) {}

  [[nodiscard]] const StagedChain& staged() const { return staged_; }
  [[nodiscard]] const Choice& choice() const { return choice_; }
  [[nodiscard]] const Plan* plan() const { return std::get_if<Plan>(&choice_.way); }

  /// Both ways use the part of the workspace that follows the staged operands.
  [[nodiscard]] std::pair<BoundChain, std::size_t> bind_for_plan() const {
    Arena arena = arena_;
    BoundChain bound = bind_workspace(staged_.chain, arena);
    if (staged_.norm) bound.x_scales = staged_.norm->scales;
    return {bound, arena.bytes_needed()};
  }

  [[nodiscard]] std::pair<Workspace, std::size_t> bind_for_cublaslt() const {
    Arena arena = arena_;
    std::size_t bytes = 0;
#if TILEPIPE_HAS_CUDA
    bytes = gpu::cublaslt_workspace_size(staged_.chain);
#endif
    const Workspace rest{arena.take(bytes), bytes};
    return {rest, arena.bytes_needed()};
  }

 private:
  Arena arena_;
  StagedChain staged_;
  Choice choice_;
};

void run_plan(const BoundChain& bound, const std::optional<RowNorm>& norm, const Plan& plan,
              const Execution& execution, const Overrides& overrides) {
  const int layers = bound.chain.layer_count;
  const int layers_per_launch = execution.options.pipelined ? layers : 1;
  std::optional<Probe> probe = overrides.probe;
  for (int first = 0; first < layers; first += layers_per_launch) {
    const Schedule schedule = make_schedule(bound.shape, plan, first, layers_per_launch);
    LaunchRequest request{bound, schedule,          execution,
                          probe, overrides.workers, first == 0 ? overrides.epoch : std::nullopt};
    if (norm && first == 0) request.norm = make_norm_schedule(*norm, schedule);
    launch(request);
    if (probe) probe = probe->after(request.ticket_count(), plan.cluster_size, layers_per_launch);
  }
}

bool is_cublaslt_by_tuning(const PreparedCall& call, const Execution& execution) {
  return call.choice().tuned && call.plan() == nullptr &&
         execution.options.kernel == Kernel::kAuto &&
         gpu::properties(execution.device.gpu).compute_capability == gpu::kHopperCapability;
}

}  // namespace

Route route_of(const Chain& chain, const Execution& execution) {
  validate(chain.operation, execution.options);
  const std::string_view own = own_backend(execution);
  if (is_empty(chain.out)) return {own};
  if (is_mixed(chain, execution)) return mixed_route(chain, execution);
  const PreparedCall call(chain, execution, nullptr, std::nullopt);
  if (call.plan() == nullptr) return {"cublaslt", std::nullopt, call.choice().tuned};
  return {own, *call.plan(), call.choice().tuned};
}

std::size_t workspace_size(const Chain& chain, const Execution& execution) {
  validate(chain.operation, execution.options);
  if (is_empty(chain.out)) return 0;
  if (is_mixed(chain, execution)) return mixed_workspace_size(chain, execution);
  const PreparedCall call(chain, execution, nullptr, std::nullopt);
  const std::size_t own_bytes = call.bind_for_plan().second;
  if (call.plan() != nullptr && !defaults_to_cublaslt(execution)) return own_bytes;
  return std::max(own_bytes, call.bind_for_cublaslt().second);
}

void run(const Chain& chain, const Execution& execution, const Overrides& overrides) {
  validate(chain.operation, execution.options);
  if (!execution.device.is_cpu()) gpu::properties(execution.device.gpu);
  if (is_empty(chain.out)) return;
  const CallScope scope(chain.operation, execution, overrides);
  if (is_mixed(chain, execution)) return run_mixed(chain, execution, overrides);
  const PreparedCall call(chain, execution, execution.workspace.data, overrides.plan);

  if (const Plan* plan = call.plan()) {
    const auto [bound, bytes] = call.bind_for_plan();
    validate_workspace(chain, execution.workspace, bytes);
    if (overrides.plan) {
      if (const auto flaw = find_flaw(*plan, bound.shape)) refuse(chain.operation, "{}", *flaw);
    }
    for (const Copy& each : call.staged().before) copy(each, execution);
    run_plan(bound, call.staged().norm, *plan, execution, overrides);
  } else {
    const auto [rest, bytes] = call.bind_for_cublaslt();
    if (bytes > execution.workspace.bytes && is_cublaslt_by_tuning(call, execution)) {
      // The caller sized its workspace before this shape was tuned, or for more tokens.
      Execution own = execution;
      own.options.kernel = Kernel::kHopper;
      return run(chain, own, overrides);
    }
    validate_workspace(chain, execution.workspace, bytes);
    for (const Copy& each : call.staged().before) copy(each, execution);
#if TILEPIPE_HAS_CUDA
    if (const auto& norm = call.staged().norm) gpu::normalize(chain.dtype, *norm, execution.stream);
    gpu::run_cublaslt(call.staged().chain,
                      {execution.device, execution.stream, rest, execution.options},
                      std::get<gpu::CublasLtChoice>(call.choice().way));
#endif
  }
  if (const auto& last = call.staged().after) copy(*last, execution);
}

}  // namespace tilepipe
