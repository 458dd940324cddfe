#include "core/experts.hpp"

#include <cmath>

#include "core/validator.hpp"

namespace tilepipe {
namespace {

ConstMatrix first_of(const ConstMatrices& all) {
  return {all.data, all.rows, all.columns, all.row_stride, all.column_stride};
}

int id_bytes(const Choices& choices) {
  return choices.id_type == IdType::kInt64 ? 8 : 4;
}
int choice_weight_bytes(const Choices& choices) {
  return choices.has_fp32_weights ? 4 : 2;
}

void check_weights(const Validator& check, std::string_view name, const ConstMatrices& all,
                   const std::optional<ConstScales>& given) {
  const std::optional<WeightScales> scales = weight_scales(given, first_of(all));
  const std::int64_t bytes = storage_bytes(scales);
  check.require_view(name, all.count == 0 ? ConstMatrix{} : first_of(all), bytes);
  check.require_view(
      name, {all.data, all.count, is_empty(first_of(all)) ? 0 : 1, all.matrix_stride}, bytes);
  if (scales) check.require_scales(name, first_of(all), *scales, all.count);
  if (all.count > kMaxExperts)
    refuse(check.operation(), "{} has {} experts, but may have {}", name, all.count, kMaxExperts);
}

void check_choices(const Validator& check, const Choices& choices, std::int64_t tokens) {
  if (choices.id_type > IdType::kInt64)
    refuse("moe", "id_type {} is not a known value", static_cast<int>(choices.id_type));
  check.require_view("expert_ids", choices.ids, id_bytes(choices));
  check.require_view("expert_weights", choices.weights, choice_weight_bytes(choices));
  check.shape("expert_ids", choices.ids, tokens, choices.ids.columns, "a row for each token");
  check.shape("expert_weights", choices.weights, tokens, choices.ids.columns,
              "the shape of expert_ids");
  if (tokens * choices.ids.columns > kMaxSlots) {
    refuse("moe", "expert_ids is [{}, {}], but may hold {} ids", tokens, choices.ids.columns,
           kMaxSlots);
  }
}

void check_clamp(const Validator& check, const MoeArguments& arguments) {
  check.clamp(arguments.clamp);
  if (!arguments.gated && (arguments.interleaved || arguments.clamp != GateClamp{})) {
    refuse(check.operation(),
           "gated is false, but interleaved, limit, alpha and up_offset need a gate");
  }
}

ConstMatrix checked_x_scales(const Validator& check, const ConstMatrix& x, ConstMatrix scales) {
  check.require_view("x", x, 1);
  check.require_view("x_scales", scales, sizeof(float));
  const std::int64_t groups = ceil_div(x.columns, kTokenScaleValues);
  if (scales.columns == 1) scales = {scales.data, scales.rows, groups, scales.row_stride, 0};
  check.shape("x_scales", scales, x.rows, groups,
              "one for each 128 values of a token, or else have one column");
  return scales;
}

/// Each has so many `rows`.
Layer split_gate_from_up(const MoeArguments& arguments, std::int64_t rows) {
  const std::int64_t step = arguments.interleaved ? 2 : 1;
  const std::int64_t first_up = !arguments.gated ? 0 : arguments.interleaved ? 1 : rows;
  const auto scales_from = [&](std::int64_t row) -> std::optional<WeightScales> {
    if (!arguments.gate_up_scales) return std::nullopt;
    return WeightScales{with_strides(*arguments.gate_up_scales, arguments.gate_up),
                        static_cast<int>(row), static_cast<int>(step)};
  };
  const std::int64_t bytes = storage_bytes(scales_from(0));
  const auto weight_from = [&](std::int64_t row) {
    const ConstMatrices& all = arguments.gate_up;
    return ConstMatrix{moved_by(all.data, row * all.row_stride * bytes), rows, all.columns,
                       step * all.row_stride, all.column_stride};
  };
  const auto bias_from = [&](std::int64_t row) -> std::optional<ConstVector> {
    const auto& all = arguments.gate_up_bias;
    if (!all) return std::nullopt;
    return ConstVector{moved_by(all->data, row * all->column_stride * kElementBytes), rows,
                       step * all->column_stride};
  };
  Layer layer{.weight = weight_from(first_up),
              .bias = bias_from(first_up),
              .activation = arguments.activation,
              .scales = scales_from(first_up)};
  if (arguments.gated) {
    layer.gate = weight_from(0);
    layer.gate_bias = bias_from(0);
    layer.gate_scales = scales_from(0);
  }
  return layer;
}

}  // namespace

void for_each_extent(const Experts& experts,
                     const std::function<void(std::string_view, const ConstMatrix&)>& visit) {
  const Choices& choices = experts.choices;
  if (experts.has_fp8_x()) visit("x", extent_of(experts.chain.x, 1));
  visit("x_scales", extent_of(experts.x_scales, sizeof(float)));
  visit("expert_ids", extent_of(choices.ids, id_bytes(choices)));
  visit("expert_weights", extent_of(choices.weights, choice_weight_bytes(choices)));
  visit("expert_map", extent_of(as_row(choices.map), sizeof(std::int32_t)));
  for (int index = 0; index < 2; ++index) {
    const Layer& layer = experts.chain.layers()[index];
    const ExpertStrides& strides = experts.strides[index];
    const std::string_view name = index == 0 ? "gate_up" : "down";
    const std::int64_t bytes = storage_bytes(layer.scales);
    visit(name, extent_of(layer.weight, bytes, experts.count, strides.weight));
    if (layer.gate) visit(name, extent_of(*layer.gate, bytes, experts.count, strides.gate));
    if (const auto& scales = layer.scales) {  // Up's rows come last, so this covers the gate's.
      for (const ConstMatrix& memory : memory_of_scales(layer.weight, *scales, experts.count))
        visit(name, memory);
    }
    for (const auto& bias : {layer.bias, layer.gate_bias}) {
      if (bias)
        visit("a bias", extent_of(as_row(*bias), kElementBytes, experts.count, strides.bias));
    }
  }
}

Layer Experts::layer_of(int expert, int layer) const {
  Layer own = chain.layers()[layer];
  const std::int64_t bytes = storage_bytes(own.scales);
  own.weight.data = moved_by(own.weight.data, expert * strides[layer].weight * bytes);
  if (own.gate) own.gate->data = moved_by(own.gate->data, expert * strides[layer].gate * bytes);
  for (auto* bias : {&own.bias, &own.gate_bias}) {
    if (*bias)
      (*bias)->data = moved_by((*bias)->data, expert * strides[layer].bias * kElementBytes);
  }
  for (auto* weight : {&own.scales, &own.gate_scales}) {
    if (!*weight || expert == 0) continue;
    ConstScales& scales = (*weight)->scales;
    scales.data = moved_by(scales.data, expert * scales.matrix_stride * bytes_per_scale(scales));
    if (ConstSecondary& secondary = scales.secondary; secondary.data != nullptr) {
      secondary.data = moved_by(secondary.data, expert * secondary.matrix_stride *
                                                    traits(scales.recipe).secondary_bytes());
    }
  }
  return own;
}

Experts make_unrouted_experts(const Validator& check, const MoeArguments& arguments,
                              std::int64_t inputs) {
  const ConstMatrices& gate_up = arguments.gate_up;
  const ConstMatrices& down = arguments.down;
  check_weights(check, "gate_up", gate_up, arguments.gate_up_scales);
  check_weights(check, "down", down, arguments.down_scales);
  Layer second{.weight = first_of(down),
               .scales = weight_scales(arguments.down_scales, first_of(down))};
  const std::int64_t rows = second.inputs() * (arguments.gated ? 2 : 1);
  const std::int64_t columns =
      inputs_of(gate_up, weight_scales(arguments.gate_up_scales, first_of(gate_up)));
  if (gate_up.count != down.count || gate_up.rows != rows || columns != inputs) {
    refuse(check.operation(),
           "gate_up is [{}, {}, {}], but must be [{}, {}, {}] to take x and feed down, which is "
           "[{}, {}, {}]",
           gate_up.count, gate_up.rows, columns, down.count, rows, inputs, down.count, down.rows,
           second.inputs());
  }
  const auto check_bias = [&](std::string_view name, const std::optional<ConstMatrix>& bias,
                              std::int64_t size) {
    if (!bias) return;
    check.require_view(name, *bias);
    check.shape(name, *bias, down.count, size, "a value for each row of each expert's weight");
  };
  check_bias("gate_up_bias", arguments.gate_up_bias, rows);
  check_bias("down_bias", arguments.down_bias, down.rows);
  check_clamp(check, arguments);
  const Choices choices{.has_map = arguments.expert_map.has_value(),
                        .map = arguments.expert_map.value_or(ConstVector{})};
  check.require_view("expert_map", as_row(choices.map), sizeof(std::int32_t));

  if (const auto& bias = arguments.down_bias)
    second.bias = ConstVector{bias->data, down.rows, bias->column_stride};
  Layer first = split_gate_from_up(arguments, second.inputs());
  first.clamp = arguments.clamp;
  return {{check.operation(), arguments.dtype, {}, {first, second}, 2},
          static_cast<int>(down.count),
          {ExpertStrides{gate_up.matrix_stride, gate_up.matrix_stride,
                         arguments.gate_up_bias.value_or(ConstMatrix{}).row_stride},
           ExpertStrides{down.matrix_stride, 0,
                         arguments.down_bias.value_or(ConstMatrix{}).row_stride}},
          choices,
          arguments.weights_on_input};
}

void require_one_choice(std::string_view operation, const Experts& experts, std::int64_t top_k) {
  if (experts.weights_on_input && top_k > 1)
    refuse(operation, "weights_on_input is set, but needs a top_k of 1, not {}", top_k);
}

Experts make_experts(const MoeArguments& arguments) {
  const Validator check("moe", arguments.dtype, arguments.activation, arguments.out);
  ConstMatrix x_scales;
  if (arguments.x_scales) {
    x_scales = checked_x_scales(check, arguments.x, *arguments.x_scales);
  } else {
    check.input("x", arguments.x, /*may_be_out=*/true);
  }
  if (!can_gather(arguments.x.rows, arguments.x.columns)) {
    refuse("moe", "x is [{}, {}], but must be smaller than 64 GiB", arguments.x.rows,
           arguments.x.columns);
  }
  Experts experts = make_unrouted_experts(check, arguments, arguments.x.columns);
  experts.chain.x = arguments.x;
  experts.chain.out = arguments.out;
  if (!is_empty(x_scales)) experts.x_scales = x_scales;
  Choices& choices = experts.choices;
  choices = {arguments.expert_ids,       arguments.expert_weights, arguments.id_type,
             arguments.has_fp32_weights, choices.has_map,          choices.map};
  check_choices(check, choices, arguments.x.rows);
  require_one_choice("moe", experts, experts.top_k());
  check.result(arguments.x.rows, arguments.down.rows);
  for_each_extent(experts,
                  [&](std::string_view name, const ConstMatrix& view) { check.apart(name, view); });
  return experts;
}

void validate_workspace(const Experts& experts, const Workspace& workspace, std::size_t needed) {
  const ConstMatrix x = experts.has_fp8_x() ? ConstMatrix{} : experts.chain.x;
  validate_workspace(Chain{.operation = "moe", .x = x, .out = experts.chain.out}, workspace,
                     needed);
  for_each_extent(experts, [&](std::string_view name, const ConstMatrix& view) {
    require_apart_from_workspace("moe", workspace, needed, name, view);
  });
}

ExpertShape shape_of(const Experts& experts) {
  ExpertShape shape{shape_of(experts.chain), experts.count, experts.top_k()};
  shape.chain.layer_storage[0].scattered_gate = false;  // No plan for experts minds.
  return shape;
}

double ExpertShape::expected_experts() const {
  const double share = std::min(1.0, static_cast<double>(top_k) / experts);
  return experts * (1 - std::pow(1 - share, static_cast<double>(chain.tokens)));
}

ChainShape decode_shape_of(const ExpertShape& shape) {
  ChainShape chain = shape.chain;
  const auto experts = static_cast<int>(std::lround(shape.expected_experts()));
  chain.layer_storage[0].output_experts = chain.layer_storage[1].input_experts = experts;
  return chain;
}

}  // namespace tilepipe
