#include "program/prepared_call.hpp"

#include "program/first_use_check.hpp"
#include "program/relocation.hpp"
#include "runtime/executor.hpp"

namespace tilepipe {
namespace {

std::string_view operation_of(const Work& work) {
  return std::visit(
      Overloaded{[](const Chain& chain) { return chain.operation; },
                 [](const LayerCall&) { return std::string_view("layer"); },
                 [](const Experts&) { return std::string_view("moe"); },
                 [](std::span<const Chain>) { return std::string_view("grouped_gemm"); }},
      work);
}

Chain with_tokens(Chain chain, std::int64_t tokens) {
  chain.x.rows = chain.out.rows = tokens;
  if (chain.residual) chain.residual->rows = tokens;
  return chain;
}

LayerCall with_tokens(LayerCall call, std::int64_t tokens) {
  call.x.rows = call.out.rows = tokens;
  if (call.residual) call.residual->rows = tokens;
  for (Matrix& next : call.next_out) next.rows = tokens;
  return call;
}

Experts with_tokens(Experts experts, std::int64_t tokens) {
  experts.chain = with_tokens(experts.chain, tokens);
  experts.choices.ids.rows = experts.choices.weights.rows = experts.x_scales.rows = tokens;
  return experts;
}

}  // namespace

std::size_t workspace_size(const Work& work, const Execution& execution) {
  const PreparedCall prepared(work, execution);
  const std::size_t own = prepared.workspace_bytes();
  if (!offers_decode(execution)) return own;
  const auto on_any_kernel = [&](const auto& call, std::int64_t tokens, std::int64_t on_gemv = 0) {
    const auto bytes_on = [&](Kernel kernel, std::int64_t most) {
      Execution forced = execution;
      forced.options.kernel = kernel;
      const auto fewer = with_tokens(call, std::min(tokens, most));
      return PreparedCall(fewer, forced).workspace_bytes();
    };
    return std::max({own, bytes_on(Kernel::kDecode, kMaxDecodeTokens),
                     bytes_on(Kernel::kAuto, kMaxDecodeTokens), bytes_on(Kernel::kHopper, tokens),
                     on_gemv > 0 ? bytes_on(Kernel::kAuto, on_gemv) : 0});
  };
  return std::visit(
      Overloaded{[&](const Chain& chain) { return on_any_kernel(chain, chain.x.rows); },
                 [&](const LayerCall& call) {
                   return on_any_kernel(call, call.x.rows,
                                        call.routed ? most_gemv_tokens(expert_shape(call)) : 0);
                 },
                 [&](const Experts& experts) {
                   return on_any_kernel(experts, experts.chain.x.rows,
                                        most_gemv_tokens(shape_of(experts)));
                 },
                 [&](std::span<const Chain>) { return own; }},
      work);
}

PreparedCall::PreparedCall(const Work& work, const Execution& execution, const Overrides& overrides)
    : work_(work), execution_{execution.device, nullptr, {no_workspace()}, execution.options} {
  Lowering lowering(operation_of(work), program_, execution_, overrides);
  std::visit(
      [&]<typename Each>(const Each& each) { lowering.add(std::unwrap_reference_t<Each>(each)); },
      work);
  route_ = lowering.route();
  workspace_bytes_ = lowering.workspace_bytes();
}

void PreparedCall::run(const Workspace& workspace, CUstream_st* stream, const MissScope& scope) {
  const auto validate_for = [&](const auto& each) {
    validate_workspace(each, workspace, workspace_bytes_);
  };
  std::visit(Overloaded{[&](const Chain& chain) { validate_for(chain); },
                        [&](const LayerCall& call) { validate_for(call); },
                        [&](const Experts& experts) { validate_for(experts); },
                        [&](std::span<const Chain> groups) {
                          std::ranges::for_each(groups, validate_for);
                        }},
             work_);
  throw_if_missed(scope);
  if (program_.empty()) return;
  if (workspace_bytes_ > 0) {
    relocate(program_, execution_.workspace.data, workspace.data, workspace_bytes_);
    execution_.workspace = workspace;
  }
  execution_.stream = stream;

  const gpu::CurrentDevice current(execution_.device.gpu);
  check_first_use(program_);
  execute(program_, execution_, scope);
  if (execution_.device.is_cpu()) throw_if_missed(scope);
}

void run(const Work& work, const Execution& execution, const Overrides& overrides) {
  PreparedCall call(work, execution, overrides);
  if (call.workspace_bytes() > execution.workspace.bytes) {
    // The caller may have sized its workspace before this shape was tuned, or for more tokens.
    Overrides own_kernel = overrides;
    own_kernel.avoids_cublaslt = true;
    call = PreparedCall(work, execution, own_kernel);
  }
  call.run(execution.workspace, execution.stream);
}

}  // namespace tilepipe
