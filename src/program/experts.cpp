// Lowers the operations whose GEMMs differ in their rows: moe and grouped_gemm.
#include <algorithm>
#include <utility>

#include "core/view.hpp"
#include "program/lowering.hpp"

namespace tilepipe {
namespace {

constexpr std::int64_t kSpilledBytes = 64 << 20;

/// Room for both layers' sorted rows.
BoundChain bind_sorted_rows(const Chain& chain, const ExpertShape& shape, Arena& arena) {
  BoundChain bound{chain, shape.chain, {}, nullptr};
  const std::int64_t rows = most_sorted_rows(shape);
  for (int layer = 0; layer < 2; ++layer) {
    const LayerShape& sizes = shape.chain.layers()[layer];
    bound.outputs[layer] =
        arena.take_matrix(rows, sizes.outputs, sizes.quantizes_output ? 1 : kElementBytes);
    if (sizes.quantizes_output)
      bound.output_scales[layer] = take_token_scales(arena, rows, sizes.outputs);
  }
  return bound;
}

Routing take_routing(const ExpertShape& shape, Arena& arena) {
  Routing routing{};
  const auto take = [&]<typename T>(T*& array, std::int64_t count) {
    array = static_cast<T*>(arena.take(count * sizeof(T)));
  };
  const int blocks = route_blocks(shape.slots());
  take(routing.row_tiles, 1);
  // With fewer tokens, tiles are lower and there may be more of them.
  take(routing.bands,
       std::min<std::int64_t>(shape.experts, shape.slots()) + shape.slots() / kExpertRowStep);
  take(routing.token_of_row, most_sorted_rows(shape));
  take(routing.places, shape.slots());
  take(routing.counts, blocks > 1 ? blocks * shape.experts : 0);
  return routing;
}

/// For `sums` in which the gate's columns and up's alternate.
GatePass take_gate_pass(DType dtype, const Layer& layer, const Matrix& sums, Arena& arena) {
  const auto from = [&](int column) {
    return ConstMatrix{moved_by(sums.data, column * kElementBytes), sums.rows, sums.columns / 2,
                       sums.row_stride, 2};
  };
  return {dtype,
          layer.activation,
          {.value = from(1),
           .gate = from(0),
           .out = arena.take_matrix(sums.rows, sums.columns / 2),
           .clamp = {layer.clamp}}};
}

}  // namespace

void Lowering::add(const Experts& experts) {
  if (!execution_.device.is_cpu() && execution_.options.kernel == Kernel::kCublasLt) {
    refuse(operation_, "kernel is 'cublaslt', which cannot follow a routing that lies on the GPU");
  }
  const Matrix& out = experts.chain.out;
  if (is_empty(out)) return;
  if (experts.count == 0 || experts.top_k() == 0)
    return add(Copy{{nullptr, out.rows, out.columns}, out});

  const ExpertShape stored{decode_shape_of(experts.chain), experts.count, experts.top_k()};
  if (overrides_.plan && overrides_.plan->is_decode && !can_decode(experts, stored))
    refuse(operation_, "the decode kernel cannot take these experts");
  const bool on_gemv =
      offers_gemv(execution_) && !overrides_.needs_own_kernel() && suits_gemv(experts, stored);
  const DecodeCandidate few{decode_shape_of(stored),
                            !on_gemv && decodes_experts(execution_, experts, stored),
                            shape_of(experts)};
  const std::optional<Plan> plan = decode_plan_for(experts.chain.dtype, few);
  const auto add_any = [&](const Experts& each) {
    if (plan) return add_decode(each.chain.dtype, *plan, decode_stages(each, *plan, arena_));
    on_gemv ? add_gemv(each, stored) : add_sorted(each);
  };
  const bool widens_x = experts.has_fp8_x() &&
                        (plan || on_gemv || !takes_fp8_x(experts, takes_quantized(execution_)));
  widens_x || experts.weights_on_input ? add_any(add_scaling(experts)) : add_any(experts);
}

void Lowering::add_gemv(const Experts& experts, const ExpertShape& shape) {
  note_route({.backend = kGemvName, .shape = shape});
  Matrix out = experts.chain.out;
  const std::optional<Copy> after = stage_output(out, arena_);
  std::vector<Copy> before;
  ConstMatrix rows = stage_rows(experts.chain.x, before, arena_);
  add_each(before);
  const Routing routing = take_routing(shape, arena_);
  add(ExpertSort{experts.choices, gemv_schedule(shape, routing)});
  for (int layer = 0; layer < 2; ++layer) {
    const Matrix results =
        arena_.take_matrix(most_sorted_rows(shape), shape.chain.layers()[layer].outputs);
    add(GemvLaunch{std::make_unique<ExpertGemv>(ExpertGemv{
        experts, layer, routing, std::exchange(rows, results), results, most_gemv_tiles(shape),
        gemv_splits(shape, layer, plan_target(execution_).sms)})});
  }
  add(WeightedSum{experts.chain.dtype, rows, routing.places, experts.choices, out});
  if (after) add(*after);
}

Experts Lowering::add_scaling(Experts experts) {
  const ConstMatrix x = experts.chain.x;
  const Matrix scaled = arena_.take_matrix(x.rows, x.columns);
  auto* ones = static_cast<float*>(std::exchange(experts.weights_on_input, false)
                                       ? arena_.take(x.rows * sizeof(float))
                                       : nullptr);
  add(ScaledRows{experts.chain.dtype, x, std::exchange(experts.x_scales, {}), experts.choices,
                 scaled, ones});
  experts.chain.x = scaled;
  if (ones != nullptr) {
    experts.choices.weights = {ones, x.rows, 1};
    experts.choices.has_fp32_weights = true;
  }
  return experts;
}

void Lowering::add_sorted(const Experts& experts) {
  const DType dtype = experts.chain.dtype;
  const StagedExperts staged = stage_operands(experts, takes_quantized(execution_), arena_);
  dequantizes_ |= !staged.expansions.empty();
  add_each(staged.expansions);
  add_each(staged.before);
  const ExpertShape shape = shape_of(staged.experts);
  BoundChain bound = bind_sorted_rows(staged.experts.chain, shape, arena_);
  bound.x_scales = staged.x_scales;
  if (staged.norm) add(RowPass{dtype, *staged.norm});
  const Routing routing = take_routing(shape, arena_);

  // A tile's width counts the gate's rows, so the plans of experts with a plain gate serve.
  ExpertShape planned = shape;
  if (const auto& given = staged.interleaved) {
    planned.chain.layer_storage[0] = {given->inputs(), given->weight.rows, /*gated=*/true,
                                      /*transposed=*/true, given->activation};
  }
  const std::optional<Tuned> winner = winner_for(dtype, planned);
  const Plan plan = winner ? std::get<Plan>(*winner) : plan_for(planned);
  note_route(
      {.backend = backend_.name, .plan = plan, .tuned = winner.has_value(), .shape = planned});

  // Results beyond L2 come back from DRAM, which a kernel of many warps keeps busier.
  const bool sums_apart =
      shape.slots() * bound.chain.out.columns * kElementBytes >= kSpilledBytes &&
      !execution_.options.max_sms && !overrides_.probe;
  const int launched = sums_apart ? kExpertStages - 1 : kExpertStages;
  for (int first = 0, stages = 0; first < launched; first += stages) {
    const bool ends_at_gate = staged.interleaved && first == 0;
    stages = execution_.options.pipelined && !ends_at_gate ? launched - first : 1;
    auto [schedule, by_expert] = make_schedule(shape, plan, first, stages);
    by_expert.routing = routing;
    if (first == 0) add(ExpertSort{experts.choices, by_expert});
    auto request = std::make_unique<LaunchRequest>(LaunchRequest{{}, bound, schedule});
    request->experts = std::make_unique<ExpertLaunch>(ExpertLaunch{staged.experts, by_expert});
    add_launch(std::move(request), stages);
    if (!ends_at_gate) continue;
    const GatePass pass = take_gate_pass(dtype, *staged.interleaved, bound.outputs[0], arena_);
    bound.outputs[0] = pass.operands.out;
    add(pass);
  }
  if (sums_apart)
    add(WeightedSum{dtype, bound.outputs[1], routing.places, experts.choices, bound.chain.out});
  if (staged.after) add(*staged.after);
}

void Lowering::add(std::span<const Chain> groups) {
  if (!execution_.device.is_cpu() && execution_.options.kernel == Kernel::kCublasLt) {
    note_route({"cublaslt"});
    overrides_ = {};
    const Arena shared = arena_;
    for (const Chain& group : groups) {
      add(group);
      rewind(shared);
    }
    return;
  }

  std::vector<Chain> chains;
  std::ranges::copy_if(groups, std::back_inserter(chains),
                       [](const Chain& group) { return !is_empty(group.out); });
  // Short tiles at the end let the SMs finish together.
  std::ranges::stable_sort(chains, std::greater(),
                           [](const Chain& group) { return group.x.columns; });
  std::vector<ChainShape> shapes;
  std::vector<Copy> results;
  for (Chain& chain : chains) {
    Expansions expansions;
    expand(chain.layers().front(), chain.dtype, arena_, expansions);
    dequantizes_ |= !expansions.empty();
    add_each(expansions);
    const StagedChain staged = stage_operands(chain, arena_);
    add_each(staged.before);
    if (staged.after) results.push_back(*staged.after);
    chain = staged.chain;
    shapes.push_back(shape_of(chain));
  }

  for (std::size_t first = 0; first < chains.size(); first += kMaxGroups) {
    const std::size_t count = std::min<std::size_t>(kMaxGroups, chains.size() - first);
    const auto part = std::span<const ChainShape>(shapes).subspan(first, count);
    const Plan plan = plan_for(part);
    note_route({.backend = backend_.name, .plan = plan});
    const auto [schedule, by_group] = make_schedule(part, plan);
    const std::span own = std::span(chains).subspan(first, count);
    auto request = std::make_unique<LaunchRequest>(
        LaunchRequest{{}, {own.front(), part.front(), {}, nullptr}, schedule});
    request->groups =
        std::make_unique<GroupLaunch>(GroupLaunch{{own.begin(), own.end()}, by_group});
    add_launch(std::move(request), /*stages=*/0);
  }
  add_each(results);
}

}  // namespace tilepipe
