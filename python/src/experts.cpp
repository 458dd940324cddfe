#include "experts.hpp"

#include <fmt/format.h>

namespace tilepipe::python {
namespace {

/// Whether the tensor has the dtype `second` rather than `first`.
bool has_second_dtype(const Tensor& tensor, nb::handle first, nb::handle second) {
  const nb::object dtype = tensor.torch_dtype();
  if (!dtype.is(first) && !dtype.is(second)) {
    tensor.argument().refuse_type(fmt::format("is {}, but must be {} or {}", text_of(dtype),
                                              text_of(first), text_of(second)));
  }
  return dtype.is(second);
}

void require_dtype(const Tensor& tensor, nb::handle wanted) {
  if (const nb::object dtype = tensor.torch_dtype(); !dtype.is(wanted)) {
    tensor.argument().refuse_type(
        fmt::format("is {}, but must be {}", text_of(dtype), text_of(wanted)));
  }
}

/// What each token has beside x.
void read_routing(Operands& operands, const Arguments& given, MoeArguments& moe) {
  const auto rows = [&](const Tensor& tensor) {
    tensor.require_device_of(operands.x());
    if (tensor.rank() != 2) tensor.require_leading_shape_of(operands.x());
    return operands.input_rows(tensor);
  };
  const Tensor ids(given["expert_ids"], Tensor::AnyDType{});
  const bool is_wide = has_second_dtype(ids, torch().int32, torch().int64);
  moe.id_type = is_wide ? IdType::kInt64 : IdType::kInt32;
  moe.expert_ids = rows(ids);

  const Tensor weights(given["expert_weights"], Tensor::AnyDType{});
  moe.has_fp32_weights = has_second_dtype(weights, torch().dtype_of(moe.dtype), torch().float32);
  moe.expert_weights = rows(weights);
  if (weights.requires_grad()) operands.depend_on(weights.object());

  if (!given["x_scales"].is_given()) return;
  const Tensor scales(given["x_scales"], Tensor::AnyDType{});
  require_dtype(scales, torch().float32);
  moe.x_scales = rows(scales);
  if (scales.requires_grad()) operands.depend_on(scales.object());
}

std::optional<ConstMatrix> read_biases(Operands& operands, const Argument& argument) {
  if (!argument.is_given()) return std::nullopt;
  return operands.tensor(argument).matrix(
      "experts' biases must have two dimensions, [experts, out]");
}

/// `moe` is MoeArguments or Moe. Beside a shared expert, the names that it has too start with
/// `prefix`.
void read_experts(Operands& operands, const Arguments& given, const std::string& prefix,
                  auto& moe) {
  const Weight gate_up = operands.weight(given["gate_up"]);
  const Weight down = operands.weight(given[prefix + "down"]);
  moe.gate_up = gate_up.values.matrices();
  moe.down = down.values.matrices();
  moe.activation = given[prefix + "activation"].activation();
  moe.gated = given["gated"].flag();
  moe.interleaved = given["interleaved"].flag();
  moe.weights_on_input = given["weights_on_input"].flag();
  moe.clamp = read_clamp(given, prefix);
  moe.gate_up_bias = read_biases(operands, given["gate_up_bias"]);
  moe.down_bias = read_biases(operands, given[prefix + "down_bias"]);
  moe.gate_up_scales = gate_up.scales;
  moe.down_scales = down.scales;
  if (!given["expert_map"].is_given()) return;
  const Tensor map(given["expert_map"], Tensor::AnyDType{});
  map.require_device_of(operands.x());
  require_dtype(map, torch().int32);
  moe.expert_map = map.vector();
}

Router read_router(Operands& operands, const Arguments& given) {
  const auto count = [&](std::string_view name, int index) {
    const nb::object value = given["group_counts"].object[index];
    return Argument{given.signature.operation, name, value}.count();
  };
  Router router{.weight = operands.tensor(given["router"]).matrix(),
                .top_k = given["top_k"].count(),
                .scoring = given["scoring"].as<std::string_view>() == "sigmoid" ? Scoring::kSigmoid
                                                                                : Scoring::kSoftmax,
                .renormalize = given["renormalize"].flag(),
                .bias = operands.vector(given["router_bias"]),
                .groups = count("groups", 0),
                .top_groups = count("top_groups", 1),
                .scale = given["scale"].number()};
  if (!given["choice_bias"].is_given()) return router;
  const Tensor bias(given["choice_bias"], Tensor::AnyDType{});
  bias.require_device_of(operands.x());
  router.has_fp32_choice_bias =
      has_second_dtype(bias, torch().dtype_of(operands.x().dtype()), torch().float32);
  router.choice_bias = bias.vector();
  return router;
}

}  // namespace

std::optional<DType> dtype_beside_fp8_x(const Arguments& given) {
  if (!given["x_scales"].is_given()) return std::nullopt;
  for (const std::string_view name : {"out", "gate_up", "down", "gate_up_bias", "down_bias"}) {
    if (const Argument each = given[name]; each.is_instance(torch().tensor_type))
      return Tensor(each).dtype();
  }
  return DType::kBFloat16;
}

MoeArguments read_moe_arguments(Operands& operands, const Arguments& given) {
  MoeArguments moe{.dtype = operands.dtype()};
  read_experts(operands, given, "", moe);
  moe.x = operands.input_rows(operands.x());
  read_routing(operands, given, moe);
  return moe;
}

Moe read_moe_block(Operands& operands, const Arguments& given) {
  Moe moe{.router = read_router(operands, given)};
  read_experts(operands, given, "experts_", moe);
  return moe;
}

}  // namespace tilepipe::python
