// Lowers layer(): as one launch of the decode kernel, or else as a chain for each of its branches.
#include "core/view.hpp"
#include "program/decode_stages.hpp"
#include "program/lowering.hpp"
#include "program/router_steps.hpp"

namespace tilepipe {

void Lowering::add(const LayerCall& call) {
  if (call.x.rows == 0) return;
  DecodeCandidate few{planned_shape(call), offers_decode(execution_), std::nullopt};
  few.wanted &= fits_decode(few.shape);
  if (call.routed) {
    const Experts& experts = call.routed->experts;
    const bool fits = call.routed->router.weight.rows <= kMaxDecodeExperts &&
                      !experts.weights_on_input && can_decode(experts, expert_shape(call));
    if (overrides_.plan && !fits) refuse(operation_, "the decode kernel cannot take these experts");
    few.wanted &=
        fits && decodes_experts(execution_, experts, expert_shape(call), /*is_in_layer=*/true);
  } else {
    few.tuned_as = {few.shape};
  }
  if (const auto plan = decode_plan_for(call.dtype, few))
    return add_decode(call.dtype, *plan, decode_stages(call, *plan, arena_));
  if (overrides_.plan || call.peers != nullptr)
    refuse(operation_, "it takes only the decode kernel's plans");

  const auto take_stream = [&] { return arena_.take_matrix(call.out.rows, call.out.columns); };
  const auto add_chain = [&](const ConstMatrix& x, const std::optional<Norm>& norm,
                             std::span<const Layer> layers,
                             const std::optional<ConstMatrix>& residual, const Matrix& out) {
    Chain chain{operation_, call.dtype, x,   {}, static_cast<int>(layers.size()),
                residual,   out,        norm};
    std::ranges::copy(layers, chain.layer_storage.begin());
    const Arena shared = arena_;
    add(chain);
    rewind(shared);
  };
  // A branch's norm comes between its last GEMM and the sum.
  const auto add_branch = [&](ConstMatrix x, const std::optional<Norm>& norm,
                              std::span<const Layer> layers, const std::optional<Norm>& branch_norm,
                              const std::optional<ConstMatrix>& residual, const Matrix& out) {
    if (!layers.empty()) {
      if (!branch_norm) return add_chain(x, norm, layers, residual, out);
      const Matrix result = take_stream();
      add_chain(x, norm, layers, std::nullopt, result);
      x = result;
    }
    add_stream_pass(call.dtype, {.input = x,
                                 .branch_norm = branch_norm.value_or(Norm{}),
                                 .residual = residual.value_or(ConstMatrix{}),
                                 .out = out});
  };

  ConstMatrix stream = call.x;
  if (call.out_proj || call.out_norm || call.residual) {
    const Matrix sum = take_stream();
    const auto layers = call.out_proj ? std::span(&*call.out_proj, 1) : std::span<const Layer>();
    add_branch(call.x, std::nullopt, layers, call.out_norm, call.residual, sum);
    stream = sum;
  }
  if (call.routed) {
    ConstMatrix normed = stream;
    if (call.norm) {
      const Matrix target = take_stream();
      add_stream_pass(call.dtype, {.input = stream, .norm = *call.norm, .normed = target});
      normed = target;
    }
    add_branch(add_routed(call, normed), std::nullopt, {}, call.block_norm, stream, call.out);
  } else {
    add_branch(stream, call.norm, *call.block, call.block_norm, stream, call.out);
  }

  // A single projection runs the norm in its own launch.
  ConstMatrix next = call.out;
  std::optional<Norm> norm = call.next_norm;
  if (norm && call.next_proj.size() != 1) {
    const Matrix normed = call.next_proj.empty() ? call.next_out.front() : take_stream();
    add_stream_pass(call.dtype,
                    {.input = next, .norm = *std::exchange(norm, {}), .normed = normed});
    next = normed;
  }
  for (std::size_t index = 0; index < call.next_proj.size(); ++index)
    add_chain(next, norm, std::span(call.next_proj).subspan(index, 1), {}, call.next_out[index]);
}

Matrix Lowering::add_routed(const LayerCall& call, const ConstMatrix& normed) {
  const Matrix result = arena_.take_matrix(normed.rows, normed.columns);
  if (is_empty(result)) return result;
  const Arena outer = arena_;
  const auto add_logits = [&](const Layer& layer, const Logits& out) {
    const Arena shared = arena_;
    std::vector<Copy> before;
    const LogitProduct product{call.dtype, stage_rows(normed, before, arena_),
                               stage_rows(layer.weight, before, arena_),
                               layer.bias.value_or(ConstVector{}), out};
    add_each(before);
    add(product);
    rewind(shared);
  };
  const ExpertChoice choice = take_choice(arena_, call);
  add_logits(call.routed->logits(), choice.logits);
  add(choice);
  Experts experts = chosen_experts(call, choice, normed);
  experts.chain.out = result;
  add(experts);
  rewind(outer);
  if (!call.block) return result;

  Chain shared{operation_, call.dtype, normed, {call.block->front(), call.block->back()},
               2,          result,     result};
  if (const auto& gate = call.routed->shared_gate) {
    const Logits logits = take_logits(arena_, normed.rows, 1);
    shared.residual.reset();
    shared.out = arena_.take_matrix(normed.rows, normed.columns);
    add_logits(*gate, logits);
    add(shared);
    add(GatedSum{call.dtype, logits, shared.out, result});
  } else {
    add(shared);
  }
  rewind(outer);
  return result;
}

void Lowering::add_stream_pass(DType dtype, AddNorm pass) {
  if (is_empty(pass.input)) return;
  const Arena shared = arena_;
  std::vector<Copy> before;
  std::vector<Copy> after;
  for (ConstMatrix* view : {&pass.input, &pass.residual}) {
    if (view->data != nullptr) *view = stage_rows(*view, before, arena_);
  }
  for (Norm* norm : {&pass.branch_norm, &pass.norm}) {
    if (norm->weight.data != nullptr) *norm = stage_norm(*norm, before, arena_);
  }
  for (Matrix* view : {&pass.out, &pass.normed}) {
    if (view->data == nullptr) continue;
    if (const auto copy = stage_output(*view, arena_)) after.push_back(*copy);
  }
  add_each(before);
  add(StreamPass{dtype, pass});
  add_each(after);
  rewind(shared);
}

}  // namespace tilepipe
