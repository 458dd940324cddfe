#include "expert_calls.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/refuse.hpp"

namespace tilepipe::python {
namespace {

constexpr std::string_view kMoe = "moe";
constexpr std::string_view kGroups = "grouped_gemm";

bool read_flag(std::string_view argument, nb::handle object) {
  if (!PyBool_Check(object.ptr())) refuse_type({kMoe, argument}, object, "a bool");
  return object.ptr() == Py_True;
}

/// Whether the tensor has the dtype `second` rather than `first`.
bool has_second_dtype(const Tensor& tensor, nb::handle first, nb::handle second) {
  const nb::object dtype = nb::getattr(tensor.object(), torch().dtype);
  if (!dtype.is(first) && !dtype.is(second)) {
    throw nb::type_error(fmt::format("{} is {}, but must be {} or {}", to_string(tensor.label()),
                                     nb::str(dtype).c_str(), nb::str(first).c_str(),
                                     nb::str(second).c_str())
                             .c_str());
  }
  return dtype.is(second);
}

}  // namespace

MoeCall::MoeCall(const MoeObjects& objects, const Options& options)
    : Operands(kMoe, objects.x),
      execution_{
          .device = x().device(), .stream = current_stream(x().device()), .options = options},
      arguments_{
          .dtype = x().dtype(),
          .x = input_rows(x()),
          .activation = read_activation(kMoe, objects.activation),
          .gated = read_flag("gated", objects.gated),
          .interleaved = read_flag("interleaved", objects.interleaved),
          .clamp = {.alpha = read_number({kMoe, "alpha"}, objects.alpha),
                    .up_offset = read_number({kMoe, "up_offset"}, objects.up_offset)},
          .gate_up_bias = biases("gate_up_bias", objects.gate_up_bias),
          .down_bias = biases("down_bias", objects.down_bias),
      } {
  const Weight gate_up = weight_operand("gate_up", objects.gate_up);
  arguments_.gate_up = gate_up.values.matrices();
  arguments_.gate_up_scales = gate_up.scales;
  const Weight down = weight_operand("down", objects.down);
  arguments_.down = down.values.matrices();
  arguments_.down_scales = down.scales;
  if (!objects.limit.is_none())
    arguments_.clamp.limit = read_number({kMoe, "limit"}, objects.limit);
  read_choices(objects.expert_ids, objects.expert_weights);
  arguments_.out = output_rows(objects.out, arguments_.x, arguments_.down.rows);
  experts_ = make_experts(arguments_);
}

void MoeCall::read_choices(nb::handle ids, nb::handle weights) {
  const Tensor id_tensor({kMoe, "expert_ids"}, ids, Tensor::AnyDType{});
  const bool is_wide = has_second_dtype(id_tensor, torch().int32, torch().int64);
  arguments_.id_type = is_wide ? IdType::kInt64 : IdType::kInt32;
  arguments_.expert_ids = choice_rows(id_tensor);

  const Tensor weight_tensor({kMoe, "expert_weights"}, weights, Tensor::AnyDType{});
  const nb::handle own_dtype = x().dtype() == DType::kBFloat16 ? torch().bfloat16 : torch().float16;
  arguments_.has_fp32_weights = has_second_dtype(weight_tensor, own_dtype, torch().float32);
  arguments_.expert_weights = choice_rows(weight_tensor);
  if (weight_tensor.requires_grad()) depend_on(weights);
}

ConstMatrix MoeCall::choice_rows(const Tensor& tensor) {
  tensor.require_device_of(x());
  if (tensor.rank() != 2) tensor.require_leading_shape_of(x());
  return input_rows(tensor);
}

std::optional<ConstMatrix> MoeCall::biases(std::string_view argument, nb::handle object) {
  if (object.is_none()) return std::nullopt;
  return operand(argument, object)
      .matrix("experts' biases must have two dimensions, [experts, out]");
}

nb::object MoeCall::run(const Overrides& overrides, std::optional<Workspace> workspace) {
  run_in_workspace(experts_, execution_, overrides, workspace, x().object());
  return finish();
}

GroupOperands::GroupOperands(int index, nb::handle input_object, nb::handle weight_object,
                             nb::handle out_object)
    : Operands(Label{kGroups, "inputs", index}, input_object), input(input_rows(x())) {
  const Weight given = weight_operand("weights", weight_object, index);
  weight = given.values.matrix();
  scales = given.scales;
  out = output_rows(out_object, input, weight.rows);
}

GroupedCall::GroupedCall(nb::handle inputs, nb::handle weights, nb::handle outs,
                         const Options& options)
    : inputs_(read_tensors({kGroups, "inputs"}, inputs)),
      weights_(read_tensors({kGroups, "weights"}, weights)),
      execution_{.options = options} {
  const std::size_t count = inputs_.size();
  const nb::tuple given_outs = outs.is_none() ? nb::tuple() : read_tensors({kGroups, "outs"}, outs);
  const std::size_t out_count = outs.is_none() ? count : given_outs.size();
  if (weights_.size() != count || out_count != count) {
    refuse(kGroups, "got {} inputs, {} weights and {} outputs, but takes as many of each", count,
           weights_.size(), out_count);
  }
  if (count == 0) return;

  std::vector<ConstMatrix> input_views;
  std::vector<ConstMatrix> weight_views;
  std::vector<Matrix> out_views;
  std::vector<std::optional<ConstScales>> scales;
  groups_.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const nb::object out = outs.is_none() ? nb::none() : nb::object(given_outs[i]);
    if (out.is_none() && !outs.is_none()) {
      refuse_type({kGroups, "outs", static_cast<int>(i)}, out, "a torch.Tensor");
    }
    const GroupOperands& group =
        groups_.emplace_back(static_cast<int>(i), inputs_[i], weights_[i], out);
    group.x().require_like(groups_.front().x());
    input_views.push_back(group.input);
    weight_views.push_back(group.weight);
    out_views.push_back(group.out);
    scales.push_back(group.scales);
  }
  const Tensor& first = groups_.front().x();
  execution_.device = first.device();
  execution_.stream = current_stream(first.device());
  chains_ = make_groups({first.dtype(), input_views, weight_views, out_views, scales});
}

bool GroupedCall::needs_gradient() const {
  return std::ranges::any_of(groups_, &Operands::needs_gradient);
}

nb::object GroupedCall::run(const Overrides& overrides, std::optional<Workspace> workspace) {
  nb::list results;
  if (groups_.empty()) return results;
  run_in_workspace(work(), execution_, overrides, workspace, groups_.front().x().object());
  for (GroupOperands& group : groups_) results.append(group.finish());
  return results;
}

}  // namespace tilepipe::python
