#include "program/decode_stages.hpp"

#include <utility>

#include "core/view.hpp"
#include "program/chain_parts.hpp"
#include "program/router_steps.hpp"
#include "program/staging.hpp"

namespace tilepipe {
namespace {

/// Some rows, as the next stage reads them.
struct Activations {
  ConstMatrix values;
  int stage = -1;  ///< That writes them.
  DeferredNorm norm = {};
};

/// How a branch ends in the residual stream, and the norm by which the next one starts.
struct Junction {
  std::optional<Norm> branch_norm = std::nullopt;
  std::optional<ConstMatrix> residual = std::nullopt;
  Matrix out = {};  ///< With no data, it goes to the workspace.
  std::optional<Norm> norm = std::nullopt;
  Matrix normed = {};  ///< With no data, only GEMMs read it.
};

class StageBuilder {
 public:
  StageBuilder(DType dtype, const Plan& plan, Arena& arena, const PeerSums* peers = nullptr)
      : dtype_(dtype), plan_(plan), arena_(arena) {
    if (peers != nullptr) result_.peers = std::make_unique<PeerSums>(*peers);
    result_.stages.reserve(plan.stage_count);
  }

  DecodeStages take() { return std::move(result_); }

  ConstMatrix input(const ConstMatrix& view, bool always_copy = false) {
    return always_copy ? copy_in(view, result_.before, arena_)
                       : stage_rows(view, result_.before, arena_);
  }
  std::optional<ConstMatrix> input(const std::optional<ConstMatrix>& view) {
    return view ? std::optional(input(*view)) : std::nullopt;
  }
  Matrix output(Matrix view) {
    if (const auto copy = stage_output(view, arena_)) result_.after.push_back(*copy);
    return view;
  }

  /// A stage of a dense layer, for gemm() or join().
  DecodeStage dense(Layer layer) {
    if (must_expand(layer, /*takes_quantized=*/true))
      expand(layer, dtype_, arena_, result_.expansions);
    stage_weights(layer, result_.before, arena_);
    return {.layer = layer};
  }

  /// With peers, the stage's result is a partial sum.
  DecodeStage summed(DecodeStage stage) {
    if (!result_.peers) return stage;
    stage.peer_sum = sums_++;
    const std::optional<ConstVector> bias = std::exchange(stage.layer.bias, std::nullopt);
    if (bias && result_.peers->device == 0) result_.peers->biases[stage.peer_sum] = *bias;
    return stage;
  }

  /// With `shares_plan`, it takes the plan's stage of the GEMM before.
  Activations gemm(DecodeStage stage, const Activations& from, Matrix out = {},
                   bool shares_plan = false) {
    if (out.data == nullptr) out = arena_.take_matrix(from.values.rows, stage.layer.weight.rows);
    stage.stream.input = from.values;
    stage.stream.out = out;
    stage.input_norm = from.norm;
    stage.source = from.stage;
    stage.planned = shares_plan ? gemms_ - 1 : gemms_++;
    return add(stage, out);
  }

  /// Adds the experts' first GEMM. Returns the second, and what that reads.
  std::pair<DecodeStage, Activations> experts(const Experts& given, const Activations& from) {
    Experts& staged = expert_operands().operands = given;
    stage_weights(staged, result_.before, arena_);
    const auto layers = staged.chain.layers();
    const std::int64_t tokens = from.values.rows;
    Matrix hidden =
        arena_.take_matrix(most_active_experts(shape_of(given)) * tokens, layers[0].weight.rows);
    hidden.rows = tokens;
    return {{.layer = layers[1], .stacking = Stacking::kInputs},
            gemm({.layer = layers[0], .stacking = Stacking::kOutputs}, from, hidden)};
  }

  /// The same for a layer's block. A shared expert's result goes into the residual of `end`, or
  /// with a branch norm into that of the last GEMM.
  std::pair<DecodeStage, Activations> block(const LayerCall& call, const Activations& normed,
                                            Junction& end) {
    if (!call.routed) return {dense(call.block->back()), gemm(dense(call.block->front()), normed)};
    const ExpertChoice choice = expert_operands().choice = take_choice(arena_, call);
    const int router = logits(call.routed->logits(), normed, choice.logits, /*shares_plan=*/false);
    int gate = -1;
    if (const auto& shared_gate = call.routed->shared_gate) {
      expert_operands().shared_gate = take_logits(arena_, choice.tokens, 1);
      gate = logits(*shared_gate, normed, expert_operands().shared_gate, /*shares_plan=*/true);
    }
    Activations routed = normed;
    routed.stage = add({.stream = {.input = normed.values},
                        .source = router,
                        .planned = gemms_,
                        .chooses = true},
                       {})
                       .stage;

    // Its weights are known in advance, so they keep DRAM busy while the choice is made.
    Activations shared;
    if (call.block) {
      const Activations hidden = gemm(dense(call.block->front()), normed);
      DecodeStage down = summed(dense(call.block->back()));
      if (!end.branch_norm) down.stream.residual = end.residual.value();
      down.second_source = gate;
      down.has_shared_gate = gate >= 0;
      shared = gemm(down, hidden);
      if (!end.branch_norm) end.residual = shared.values;
    }
    auto [last, hidden] = experts(chosen_experts(call, choice, normed.values), routed);
    last.second_source = shared.stage;
    last.stream.residual = shared.values;
    return {last, hidden};
  }

  /// Returns the stream after the junction, and what the next branch reads.
  std::pair<ConstMatrix, Activations> join(const std::optional<DecodeStage>& last, Activations from,
                                           Junction junction) {
    if (last && junction.branch_norm) {
      from = gemm(*last, from);
    } else if (last) {
      from = gemm(*last, from, std::exchange(junction.out, {}));
      result_.stages.back().stream.residual = junction.residual.value_or(ConstMatrix{});
      junction.residual.reset();
      // In FP16, a large value times the norm's weight could overflow before the rms divides it.
      if (junction.norm && junction.normed.data == nullptr && dtype_ == DType::kBFloat16)
        return {from.values, defer(*junction.norm, from)};
    }
    return add_pass(from, junction);
  }

 private:
  Activations add(const DecodeStage& stage, const ConstMatrix& result) {
    result_.stages.push_back(stage);
    return {result, static_cast<int>(result_.stages.size()) - 1};
  }

  DecodeExperts& expert_operands() {
    if (!result_.experts) result_.experts = std::make_unique<DecodeExperts>();
    return *result_.experts;
  }

  /// Returns the stage's number.
  int logits(Layer layer, const Activations& from, const Logits& out, bool shares_plan) {
    stage_weight(layer.weight, kElementBytes, result_.before, arena_);
    const Matrix halves{out.data, from.values.rows, 2 * layer.weight.rows, 2 * out.stride};
    return gemm({.layer = layer, .gives_logits = true}, from, halves, shares_plan).stage;
  }

  Matrix take_like(const ConstMatrix& view) { return arena_.take_matrix(view.rows, view.columns); }

  Norm staged(const std::optional<Norm>& norm) {
    return norm ? stage_norm(*norm, result_.before, arena_) : Norm{};
  }

  /// Gives the norm to the last GEMM and to its readers.
  Activations defer(const Norm& norm, const Activations& stream) {
    DecodeStage& stage = result_.stages.back();
    const std::int64_t columns = stream.values.columns;
    const std::int64_t floats =
        round_up(stream.values.rows, 2) * ceil_div(columns, kDecodeWidthStep);
    stage.stream.norm = staged(norm);
    stage.stream.normed = take_like(stream.values);
    stage.own_norm = {static_cast<float*>(arena_.take(floats * sizeof(float))),
                      static_cast<int>(ceil_div(columns, plan_.stages[stage.planned].tile_width)),
                      norm.eps};
    return {stage.stream.normed, stream.stage, stage.own_norm};
  }

  /// It adds no stage if the junction leaves nothing to do.
  std::pair<ConstMatrix, Activations> add_pass(const Activations& from, Junction junction) {
    const bool changes_stream = junction.branch_norm || junction.residual;
    if (!changes_stream && !junction.norm) return {from.values, from};
    if (changes_stream && junction.out.data == nullptr) junction.out = take_like(from.values);
    if (junction.norm && junction.normed.data == nullptr) junction.normed = take_like(from.values);
    const AddNorm pass{
        from.values,  staged(junction.branch_norm), junction.residual.value_or(ConstMatrix{}),
        junction.out, staged(junction.norm),        junction.normed};
    const ConstMatrix stream = changes_stream ? pass.out : from.values;
    return {stream, add({.stream = pass, .source = from.stage, .planned = gemms_},
                        junction.norm ? pass.normed : stream)};
  }

  DType dtype_;
  const Plan& plan_;
  Arena& arena_;
  DecodeStages result_;
  int gemms_ = 0;
  int sums_ = 0;
};

}  // namespace

DecodeStages decode_stages(const Chain& chain, const Plan& plan, Arena& arena,
                           const PeerSums* peers) {
  StageBuilder builder(chain.dtype, plan, arena, peers);
  // With more stages, x has been read in full before any output exists.
  const bool overwrites_x =
      chain.layer_count == 1 && !chain.norm && may_overlap(chain.x, chain.out);
  Activations next =
      builder.join(std::nullopt, {builder.input(chain.x, overwrites_x)}, {.norm = chain.norm})
          .second;
  for (const Layer& layer : chain.layers().first(chain.layer_count - 1))
    next = builder.gemm(builder.dense(layer), next);
  builder.join(builder.summed(builder.dense(chain.layers().back())), next,
               {.residual = builder.input(chain.residual), .out = builder.output(chain.out)});
  return builder.take();
}

DecodeStages decode_stages(const Experts& experts, const Plan& plan, Arena& arena) {
  StageBuilder builder(experts.chain.dtype, plan, arena);
  const auto [last, hidden] = builder.experts(experts, {builder.input(experts.chain.x)});
  builder.gemm(last, hidden, builder.output(experts.chain.out));
  return builder.take();
}

DecodeStages decode_stages(const LayerCall& call, const Plan& plan, Arena& arena) {
  StageBuilder builder(call.dtype, plan, arena, call.peers);
  const Activations x{builder.input(call.x)};
  const auto [residual, normed] = builder.join(
      call.out_proj ? std::optional(builder.summed(builder.dense(*call.out_proj))) : std::nullopt,
      x,
      {.branch_norm = call.out_norm, .residual = builder.input(call.residual), .norm = call.norm});

  Junction end{call.block_norm, residual, builder.output(call.out), call.next_norm};
  if (call.next_norm && call.next_proj.empty()) end.normed = builder.output(call.next_out.front());
  const auto [last, hidden] = builder.block(call, normed, end);
  const Activations next = builder.join(builder.summed(last), hidden, end).second;
  for (std::size_t index = 0; index < call.next_proj.size(); ++index) {
    builder.gemm(builder.dense(call.next_proj[index]), next, builder.output(call.next_out[index]),
                 /*shares_plan=*/index > 0);
  }
  return builder.take();
}

}  // namespace tilepipe
