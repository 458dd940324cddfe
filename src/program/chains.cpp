// Lowers dense blocks: alone, or as one device's part of a parallel call.
#include <algorithm>
#include <limits>
#include <utility>

#include "core/view.hpp"
#include "plan/cost_model.hpp"
#include "program/chain_parts.hpp"
#include "program/lowering.hpp"

namespace tilepipe {
namespace {

constexpr double kForever = std::numeric_limits<double>::infinity();

/// Only our kernels have schedulers and a fixed order of sums, so either asks for them too.
bool asks_for_own_kernel(const Options& options) {
  const Kernel kernel = wanted_kernel(options.kernel);
  return kernel == Kernel::kAuto ? options.scheduler != Scheduler::kAuto || options.batch_invariant
                                 : kernel != Kernel::kCublasLt;
}

}  // namespace

bool Lowering::takes(const Tuned& winner) const {
  const Options& options = execution_.options;
  const auto* plan = std::get_if<Plan>(&winner);
  if (plan == nullptr) return !asks_for_own_kernel(options) && !overrides_.avoids_cublaslt;
  return !plan->is_decode && options.kernel != Kernel::kCublasLt;
}

bool Lowering::leaves_for_cublaslt(DType dtype, const ChainShape& shape, double own_us) const {
  const Options& options = execution_.options;
  // The model of cuBLASLt is for the whole GPU.
  return !execution_.device.is_cpu() && options.pipelined && !options.max_sms &&
         !overrides_.needs_own_kernel() && takes(gpu::CublasLtChoice{}) &&
         prefers_cublaslt(plan_target(execution_).machine, dtype, shape, own_us) &&
         gpu::has_cublaslt();
}

Tuned Lowering::quicker_route(DType dtype, const ChainShape& shape) const {
  if (!leaves_for_cublaslt(dtype, shape, kForever)) return plan_for(shape);
  const PlanTarget target = plan_target(execution_);
  // Where the decode kernel has left a call, the Hopper kernel is no quicker.
  const TimedPlan own =
      decodes_chain(execution_, dtype, shape)
          ? choose_decode_plan(shape, target.machine, decode_residency(execution_))
          : choose_timed_plan(shape, target);
  if (leaves_for_cublaslt(dtype, shape, own.time_us)) return gpu::CublasLtChoice{};
  return own.plan.is_decode ? plan_for(shape) : own.plan;
}

void Lowering::add(const Chain& chain) {
  if (is_empty(chain.out)) return;
  if (chain.x.rows <= kMaxDecodeTokens || overrides_.plan) {
    const ChainShape shape = decode_shape_of(chain);
    const bool wanted = decodes_chain(execution_, chain.dtype, shape);
    if (const auto plan =
            decode_plan_for(chain.dtype, {shape, wanted, {{shape}}, /*may_leave=*/true}))
      return add_decode(chain.dtype, *plan, decode_stages(chain, *plan, arena_));
  }

  const bool keeps_quantized = takes_quantized(execution_);
  if (is_one_part(chain, keeps_quantized)) return add_part(chain);
  const ChainParts parts = cut_into_parts(chain, keeps_quantized, arena_);
  dequantizes_ |= !parts.expansions.empty();
  add_each(parts.expansions);
  const Arena shared = arena_;
  for (const Chain& part : parts.chains) {
    if (!is_empty(part.out)) add_part(part);
    rewind(shared);
    overrides_ = {.avoids_cublaslt = overrides_.avoids_cublaslt};
  }
}

void Lowering::add_part(const Chain& chain) {
  const Options& options = execution_.options;
  const StagedChain staged = stage_operands(chain, arena_);
  const ChainShape shape = shape_of(staged.chain);
  add_each(staged.before);

  const bool defaults_to_cublaslt = !execution_.device.is_cpu() && !overrides_.plan &&
                                    (options.kernel == Kernel::kCublasLt ||
                                     (!backend_.rivals_cublaslt && !asks_for_own_kernel(options)));
  std::optional<Tuned> winner =
      winner_for(chain.dtype, {shape}, decodes_chain(execution_, chain.dtype, shape));
  if (winner && !takes(*winner)) winner.reset();
  const Tuned choice = winner                 ? *winner
                       : defaults_to_cublaslt ? Tuned(gpu::CublasLtChoice{})
                                              : quicker_route(chain.dtype, shape);

  // Fewer tokens may take the other route, so the workspace must hold either.
  const Arena shared = arena_;
  const auto* plan = std::get_if<Plan>(&choice);
  if (plan == nullptr) {
    note_route({.backend = "cublaslt", .tuned = winner.has_value(), .shape = {shape}});
    if (staged.norm) add(RowPass{chain.dtype, *staged.norm});
    add_on_cublaslt(staged.chain, std::get<gpu::CublasLtChoice>(choice));
  } else if (defaults_to_cublaslt) {
    arena_.take(gpu::cublaslt_workspace_size(staged.chain));
  }
  rewind(shared);

  if (plan == nullptr) {
    bind_workspace(staged.chain, shape, arena_);
  } else {
    note_route(
        {.backend = backend_.name, .plan = *plan, .tuned = winner.has_value(), .shape = {shape}});
    const int stages = options.pipelined ? shape.layer_count : 1;
    for (int first = 0; first < shape.layer_count; first += stages) {
      rewind(shared);
      // NOLINTNEXTLINE(modernize-make-unique): it would copy kilobytes in every call.
      std::unique_ptr<LaunchRequest> request(
          new LaunchRequest{{},
                            bind_workspace(staged.chain, shape, arena_),
                            make_schedule(shape, *plan, first, stages)});
      if (staged.norm) request->bound.x_scales = staged.norm->scales;
      if (staged.norm && first == 0)
        request->norm =
            make_norm_schedule(*staged.norm, request->schedule, options.batch_invariant);
      add_launch(std::move(request), stages);
    }
  }
  if (staged.after) add(*staged.after);
}

void Lowering::add_on_cublaslt(const Chain& chain, const gpu::CublasLtChoice& choice) {
  add(LibraryChain{std::make_unique<Chain>(chain), choice,
                   arena_.take(gpu::cublaslt_workspace_size(chain))});
}

void Lowering::add_linked(Chain chain, const ChainShape& shape, Links links, bool has_row_pass) {
  RowNorm pass;
  if (has_row_pass) {
    pass =
        take_row_pass(arena_, std::exchange(links.stages[0].input, {}).values, shape.main_loop());
    chain.x = pass.target;
  }
  const Plan plan = plan_for(shape);
  auto request = std::make_unique<LaunchRequest>(
      LaunchRequest{{}, bind_workspace(chain, shape, arena_), make_schedule(shape, plan)});
  request->bound.links = std::make_shared<const Links>(std::move(links));
  request->bound.x_scales = pass.scales;
  if (has_row_pass) request->norm = make_norm_schedule(pass, request->schedule);
  add_launch(std::move(request), shape.layer_count);
}

}  // namespace tilepipe
