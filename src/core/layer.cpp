#include "core/layer.hpp"

#include <utility>

#include "core/validator.hpp"

namespace tilepipe {
namespace {

constexpr std::string_view kLayerName = "layer";
constexpr BlockNames kBlockNames{"block.up",      "block.gate",      "block.down",
                                 "block.up_bias", "block.gate_bias", "block.down_bias"};
constexpr BlockNames kSharedNames{"shared.up",      "shared.gate",      "shared.down",
                                  "shared.up_bias", "shared.gate_bias", "shared.down_bias"};

/// What messages call a part's fields.
struct PartNames {
  std::string_view weight, bias_or_eps, offset_or_out;
};
constexpr PartNames kOutProj{"out_proj.weight", "out_proj.bias", ""};
constexpr PartNames kOnlyNextProj{"next_proj.weight", "next_proj.bias", "next_out"};
constexpr std::array<PartNames, kMaxNextProjections> kNextProj{
    {{"next_proj[0].weight", "next_proj[0].bias", "next_out[0]"},
     {"next_proj[1].weight", "next_proj[1].bias", "next_out[1]"},
     {"next_proj[2].weight", "next_proj[2].bias", "next_out[2]"},
     {"next_proj[3].weight", "next_proj[3].bias", "next_out[3]"}}};

/// Calls `visit(names, norm)` for each norm that is given.
void for_each_norm(const auto& call, const auto& visit) {
  const auto one = [&](const PartNames& names, const std::optional<Norm>& norm) {
    if (norm) visit(names, *norm);
  };
  one({"out_norm.weight", "out_norm.eps", "out_norm.offset"}, call.out_norm);
  one({"norm.weight", "norm.eps", "norm.offset"}, call.norm);
  one({"block_norm.weight", "block_norm.eps", "block_norm.offset"}, call.block_norm);
  one({"next_norm.weight", "next_norm.eps", "next_norm.offset"}, call.next_norm);
}

int choice_bias_bytes(const Router& router) {
  return router.has_fp32_choice_bias ? 4 : 2;
}

/// Calls `visit(name, view)` for all that the call reads, and for `out`.
void for_each_operand(const LayerCall& call, const auto& visit) {
  Chain products = products_of(call);
  products.residual = call.residual;
  for_each_view(products, visit);
  for_each_norm(call, [&](const PartNames& names, const Norm& norm) {
    visit(names.weight, as_row(norm.weight));
  });
  if (!call.routed) return;
  const auto& [experts, router, shared_gate] = *call.routed;
  for_each_extent(experts, visit);
  for (const Layer& layer : {call.routed->logits(), shared_gate.value_or(Layer{})}) {
    visit("a weight", layer.weight);
    if (layer.bias) visit("a bias", as_row(*layer.bias));
  }
  if (router.choice_bias)
    visit("router.choice_bias", extent_of(as_row(*router.choice_bias), choice_bias_bytes(router)));
}

Layer checked_linear(const Validator& check, const PartNames& names, const Linear& linear,
                     std::string_view source, std::int64_t inputs) {
  const Layer layer{.weight = linear.weight,
                    .bias = linear.bias,
                    .scales = weight_scales(linear.scales, linear.weight)};
  check.weight(names.weight, layer.weight, layer.scales, source, inputs);
  check.vector(names.bias_or_eps, layer.bias, layer.weight.rows);
  return layer;
}

void check_router(const Validator& check, const Router& router, std::int64_t hidden) {
  checked_linear(check, {"router.weight", "router.bias", ""}, {router.weight, router.bias},
                 "the residual", hidden);
  const std::int64_t experts = router.weight.rows;
  if (experts > kMaxRoutedExperts)
    refuse(kLayerName, "router.weight has {} rows, but may have {}", experts, kMaxRoutedExperts);
  if (router.scoring > Scoring::kSigmoid)
    refuse(kLayerName, "router.scoring {} is not a known value", static_cast<int>(router.scoring));
  if (router.groups < 1 || router.groups > kMaxRouterGroups || experts % router.groups != 0) {
    refuse(kLayerName, "router.groups is {}, but must divide the {} experts and be at most {}",
           router.groups, experts, kMaxRouterGroups);
  }
  if (router.top_groups < 1 || router.top_groups > router.groups) {
    refuse(kLayerName, "router.top_groups is {}, but must be from 1 to the {} groups",
           router.top_groups, router.groups);
  }
  const std::int64_t eligible = experts / router.groups * router.top_groups;
  if (router.top_k < 1 || router.top_k > std::min<std::int64_t>(eligible, kMaxTopK)) {
    refuse(kLayerName,
           "router.top_k is {}, but must be from 1 to the {} experts that can be chosen, and at "
           "most {}",
           router.top_k, eligible, kMaxTopK);
  }
  if (!std::isfinite(router.scale))
    refuse(kLayerName, "router.scale is {}, but must be finite", router.scale);
  if (!router.choice_bias) return;
  check.require_view("router.choice_bias", as_row(*router.choice_bias), choice_bias_bytes(router));
  if (router.choice_bias->size != experts) {
    refuse(kLayerName, "router.choice_bias has {} values, but must have {}, one for each expert",
           router.choice_bias->size, experts);
  }
}

RoutedExperts checked_experts(const Validator& check, DType dtype, const Moe& moe,
                              std::int64_t tokens, std::int64_t hidden) {
  const MoeArguments weights{.dtype = dtype,
                             .gate_up = moe.gate_up,
                             .down = moe.down,
                             .activation = moe.activation,
                             .gated = moe.gated,
                             .interleaved = moe.interleaved,
                             .clamp = moe.clamp,
                             .gate_up_bias = moe.gate_up_bias,
                             .down_bias = moe.down_bias,
                             .gate_up_scales = moe.gate_up_scales,
                             .down_scales = moe.down_scales,
                             .expert_map = moe.expert_map,
                             .weights_on_input = moe.weights_on_input};
  RoutedExperts routed{make_unrouted_experts(check, weights, hidden), moe.router, std::nullopt};
  const Layer& down = routed.experts.chain.layers()[1];
  check.shape("block.down", shape_in_values(down.weight, down.scales), hidden, down.inputs(),
              "for each expert, to be added to the residual");
  check_router(check, moe.router, hidden);
  require_one_choice(kLayerName, routed.experts, moe.router.top_k);
  const std::int64_t choices = moe.expert_map ? moe.expert_map->size : moe.down.count;
  if (choices != moe.router.weight.rows) {
    refuse(kLayerName, "{} has {} {}, but must have {}, one for each row of router.weight",
           moe.expert_map ? "block.expert_map" : "block.gate_up", choices,
           moe.expert_map ? "values" : "experts", moe.router.weight.rows);
  }
  if (!can_gather(tokens, hidden) || tokens * moe.router.top_k > kMaxSlots) {
    refuse(kLayerName,
           "the residual is [{}, {}], but must be smaller than 64 GiB and make at most {} choices",
           tokens, hidden, kMaxSlots);
  }
  if (!moe.shared_gate) return routed;
  if (!moe.shared || moe.shared_gate->scales)
    refuse(kLayerName, "shared_gate was given, but needs shared and must not be quantised");
  routed.shared_gate = checked_linear(check, {"shared_gate.weight", "shared_gate.bias", ""},
                                      *moe.shared_gate, "the residual", hidden);
  check.shape("shared_gate.weight", moe.shared_gate->weight, 1, hidden, "a logit for each token");
  return routed;
}

void check_next_outs(const Validator& check, const LayerCall& call) {
  for (std::size_t index = 0; index < call.next_out.size(); ++index) {
    const Matrix& next = call.next_out[index];
    const std::string_view name =
        (call.next_out.size() == 1 ? kOnlyNextProj : kNextProj[index]).offset_or_out;
    check.require_view(name, next);
    check.shape(name, next, call.x.rows,
                call.next_proj.empty() ? call.out.columns : call.next_proj[index].weight.rows,
                "the shape of its result");
    if (overlaps_itself(next)) refuse(kLayerName, "{} must not overlap itself", name);
    const auto require_apart = [&](std::string_view other_name, const ConstMatrix& other) {
      if (!may_overlap(next, other)) return;
      refuse(kLayerName, "{} (at {}) overlaps {} (at {}), but must be apart", name, next.data,
             other_name, other.data);
    };
    for_each_operand(call, require_apart);
    for (std::size_t other = 0; other < index; ++other)
      require_apart(kNextProj[other].offset_or_out, call.next_out[other]);
  }
}

}  // namespace

LayerCall make_layer(const LayerArguments& arguments) {
  const auto& [dtype, x, residual, out_proj, out_norm, norm, block, block_norm, next_norm,
               next_proj, out, next_out] = arguments;
  if (next_proj.size() > kMaxNextProjections) {
    refuse(kLayerName, "next_proj has {} projections, but may have {}", next_proj.size(),
           kMaxNextProjections);
  }
  const std::size_t results = next_proj.empty() && next_norm ? 1 : next_proj.size();
  if (next_out.size() != results) {
    refuse(kLayerName, "next_out has {} matrices, but next_norm and next_proj give {}",
           next_out.size(), results);
  }
  const Moe* moe = std::get_if<Moe>(&block);
  const Mlp* mlp = moe == nullptr ? &std::get<Mlp>(block) : moe->shared ? &*moe->shared : nullptr;
  const Validator check(kLayerName, dtype, moe != nullptr ? moe->activation : mlp->activation, out);
  check.input("x", x, /*may_be_out=*/true);
  LayerCall call{.dtype = dtype,
                 .x = x,
                 .residual = residual,
                 .out_norm = out_norm,
                 .norm = norm,
                 .block_norm = block_norm,
                 .next_norm = next_norm,
                 .out = out,
                 .next_out = {next_out.begin(), next_out.end()}};
  if (out_proj) call.out_proj = checked_linear(check, kOutProj, *out_proj, "x", x.columns);

  const std::int64_t hidden = out_proj ? out_proj->weight.rows : x.columns;
  const std::string_view stream = out_proj ? "the output of out_proj" : "x";
  if (mlp != nullptr) {
    const BlockNames& names = moe != nullptr ? kSharedNames : kBlockNames;
    call.block =
        Validator(kLayerName, dtype, mlp->activation, out).block(*mlp, names, stream, hidden);
    check.shape(names.down, shape_in_values(mlp->down, call.block->back().scales), hidden,
                mlp->up.rows, "to be added to the residual");
  }
  if (moe != nullptr) {
    call.routed =
        std::make_shared<RoutedExperts>(checked_experts(check, dtype, *moe, x.rows, hidden));
  }
  for_each_norm(call, [&](const PartNames& names, const Norm& each) {
    check.vector(names.weight, each.weight, hidden, "column of the residual");
    check.eps(names.bias_or_eps, each.eps);
    if (!std::isfinite(each.offset))
      refuse(kLayerName, "{} is {}, but must be finite", names.offset_or_out, each.offset);
  });
  for (const Linear& linear : next_proj) {
    const PartNames& names =
        next_proj.size() == 1 ? kOnlyNextProj : kNextProj[call.next_proj.size()];
    call.next_proj.push_back(checked_linear(check, names, linear, "the new residual", hidden));
  }
  check.result(x.rows, hidden, residual);
  check_next_outs(check, call);
  if (moe == nullptr) return call;
  for_each_extent(call.routed->experts,
                  [&](std::string_view name, const ConstMatrix& view) { check.apart(name, view); });
  if (const auto& bias = moe->router.choice_bias)
    check.apart("router.choice_bias", extent_of(as_row(*bias), choice_bias_bytes(moe->router)));
  return call;
}

Chain products_of(const LayerCall& call) {
  static_assert(3 + kMaxNextProjections <= kMaxLayers);
  Chain chain{.operation = kLayerName, .dtype = call.dtype, .x = call.x, .out = call.out};
  const auto add = [&](const Layer& layer) { chain.layer_storage[chain.layer_count++] = layer; };
  if (call.out_proj) add(*call.out_proj);
  if (call.block) std::ranges::for_each(*call.block, add);
  std::ranges::for_each(call.next_proj, add);
  return chain;
}

ChainShape planned_shape(const LayerCall& call) {
  ChainShape shape = decode_shape_of(products_of(call));
  for (std::size_t more = call.next_proj.size(); more > 1; --more) {
    const LayerShape last = std::exchange(shape.layer_storage[--shape.layer_count], {});
    LayerShape& merged = shape.layer_storage[shape.layer_count - 1];
    // One that the decode kernel cannot take must not be hidden.
    merged.outputs =
        std::min(merged.outputs, last.outputs) == 0 ? 0 : merged.outputs + last.outputs;
    merged.transposed |= last.transposed;
    merged.quantizes_output = false;
  }
  if (!call.routed) return shape;
  const auto insert = [&](int place, const LayerShape& layer) {
    std::shift_right(shape.layer_storage.begin() + place, shape.layer_storage.end(), 1);
    shape.layer_storage[place] = layer;
    ++shape.layer_count;
  };
  const ConstMatrix& router = call.routed->router.weight;
  const int first = call.out_proj ? 1 : 0;
  const ChainShape experts = decode_shape_of(expert_shape(call));
  insert(first, {router.columns, router.rows});
  for (int index = 0; index < 2; ++index)
    insert(first + (call.block ? 3 : 1) + index, experts.layers()[index]);
  return shape;
}

ExpertShape expert_shape(const LayerCall& call) {
  const Experts& experts = call.routed->experts;
  ExpertShape shape{decode_shape_of(experts.chain), experts.count, call.routed->router.top_k};
  shape.chain.tokens = call.x.rows;
  return shape;
}

void validate_workspace(const LayerCall& call, const Workspace& workspace, std::size_t needed) {
  if (needed == 0) return;
  require_workspace(kLayerName, workspace, needed);
  const auto require_apart = [&](std::string_view name, const ConstMatrix& view) {
    require_apart_from_workspace(kLayerName, workspace, needed, name, view);
  };
  for_each_operand(call, require_apart);
  for (const Matrix& next : call.next_out) require_apart("next_out", next);
}

}  // namespace tilepipe
