#include "call.hpp"

#include <algorithm>

#include "experts.hpp"
#include "program/recent_call.hpp"

namespace tilepipe::python {
namespace {

/// A workspace from torch's allocator. Freeing it once the call is queued is safe: torch hands the
/// block only to later work on the same stream. It needs the GIL.
class Scratch {
 public:
  /// On the device of the tensor `like`, which is the call's.
  Scratch(std::size_t bytes, const Execution& execution, nb::handle like) {
    if (bytes == 0) return;
    // Making a tensor takes microseconds. The allocator's own entry serves only the current GPU.
    if (!execution.device.is_cpu() && !torch().allocate_block.is_none() &&
        nb::cast<int>(torch().current_gpu()) == execution.device.gpu) {
      address_ = torch().allocate_block(bytes, reinterpret_cast<std::uintptr_t>(execution.stream));
      workspace_ = {to_pointer(address_), bytes};
    } else {
      tensor_ = like.attr(torch().new_empty)(bytes, nb::arg("dtype") = torch().uint8);
      workspace_ = {data_of(tensor_), bytes};
    }
  }
  ~Scratch() {
    try {
      if (address_.is_valid()) torch().free_block(address_);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("freeing tilepipe's workspace");
    }
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[nodiscard]] Workspace workspace() const { return workspace_; }

 private:
  Workspace workspace_ = {};
  nb::object tensor_;
  nb::object address_;  ///< Of a block that has no tensor.
};

Workspace read_workspace(const Argument& argument, const Tensor& x) {
  const Tensor tensor(argument, Tensor::AnyDType{});
  tensor.require_device_of(x);
  if (!nb::cast<bool>(tensor.object().attr("is_contiguous")()))
    argument.refuse_value("has gaps, but must be contiguous");
  return {data_of(tensor.object()), nb::cast<std::size_t>(tensor.object().attr("nbytes"))};
}

Linear read_linear(Operands& operands, const Argument& weight, const Argument& bias) {
  Linear linear;
  operands.matrix(weight, linear.weight, linear.scales);
  linear.bias = operands.vector(bias);
  return linear;
}

/// `place` is the norm's among the four.
std::optional<Norm> read_norm(Operands& operands, const Arguments& given, const std::string& name,
                              int place) {
  const std::optional<ConstVector> weight = operands.vector(given[name]);
  if (!weight) return std::nullopt;
  const auto setting = [&](const std::string& label, int index) {
    const nb::object value = given["norm_settings"].object[2 * place + index];
    return Argument{given.signature.operation, label, value}.number();
  };
  return Norm{*weight, setting(name + ".eps", 0), setting(name + ".offset", 1)};
}

}  // namespace

Call::Call(const Signature& signature, nb::tuple values, const Options& options)
    : values_(std::move(values)) {
  const Arguments given{signature, values_};
  const std::string_view operation = signature.operation;
  if (operation == "mlp") {
    read_mlp(given);
  } else if (operation == "chain") {
    read_chain(given);
  } else if (operation == "layer" || operation == "expert_layer") {
    read_layer(given);
  } else if (operation == "moe") {
    read_moe(given);
  } else if (operation == "grouped_gemm") {
    read_grouped_gemm(given);
  } else {
    refuse(operation, "the extension has no such operation");
  }
  execution_ = execution_on(results_.empty() ? Device::cpu() : results_[0].x().device(), options);
}

void Call::read_mlp(const Arguments& given) {
  Operands& operands = results_.emplace_back(given["x"]);
  MlpArguments mlp{.dtype = operands.x().dtype(), .x = operands.input_rows(operands.x())};
  operands.mlp_weights(given, mlp);
  mlp.norm_weight = operands.vector(given["norm_weight"]);
  mlp.norm_eps = given["norm_eps"].number();
  mlp.clamp = read_clamp(given);
  mlp.residual = operands.residual_rows(given["residual"]);
  mlp.out = operands.output_rows(given["out"], mlp.x, mlp.down.rows);
  work_ = make_chain(mlp);
  tunable_ = mlp;
}

void Call::read_chain(const Arguments& given) {
  Operands& operands = results_.emplace_back(given["x"]);
  for (const Argument& weight : given["weights"].items()) weights_.add(operands, weight);
  ChainArguments chain{.dtype = operands.x().dtype(),
                       .x = operands.input_rows(operands.x()),
                       .weights = weights_.matrices,
                       .activation = given["activation"].activation(),
                       .scales = weights_.scales};
  chain.out = operands.output_rows(given["out"], chain.x, weights_.outputs());
  work_ = make_chain(chain);
  tunable_ = chain;
}

void Call::read_layer(const Arguments& given) {
  Operands& operands = results_.emplace_back(given["x"]);
  LayerArguments layer{.dtype = operands.x().dtype(),
                       .x = operands.input_rows(operands.x()),
                       .residual = operands.residual_rows(given["residual"]),
                       .out_norm = read_norm(operands, given, "out_norm", 0),
                       .norm = read_norm(operands, given, "norm", 1),
                       .block_norm = read_norm(operands, given, "block_norm", 2),
                       .next_norm = read_norm(operands, given, "next_norm", 3)};
  if (const Argument weight = given["out_proj"]; weight.is_given())
    layer.out_proj = read_linear(operands, weight, given["out_proj_bias"]);
  const auto read_block = [&] {
    Mlp mlp{.clamp = read_clamp(given)};
    operands.mlp_weights(given, mlp);
    return mlp;
  };
  if (given.signature.operation == "layer") {
    layer.block = read_block();
  } else {
    Moe& moe = layer.block.emplace<Moe>(read_moe_block(operands, given));
    if (given["up"].is_given()) moe.shared = read_block();
    if (const Argument weight = given["shared_gate"]; weight.is_given())
      moe.shared_gate = read_linear(operands, weight, given["shared_gate_bias"]);
  }
  const std::vector<Argument> biases = given["next_proj_bias"].items();
  for (const Argument& weight : given["next_proj"].items())
    next_proj_.push_back(read_linear(operands, weight, biases.at(weight.index)));

  std::vector<std::int64_t> widths{layer.out_proj ? layer.out_proj->weight.rows : layer.x.columns};
  for (const Linear& linear : next_proj_) widths.push_back(linear.weight.rows);
  if (next_proj_.empty() && layer.next_norm) widths.push_back(widths.front());
  const Argument all_outs = given["outs"];
  const auto outs = all_outs.is_given() ? all_outs.items() : std::vector(widths.size(), all_outs);
  layer.out = operands.output_rows(outs.at(0), layer.x, widths.front());
  for (std::size_t i = 1; i < widths.size(); ++i)
    next_out_.push_back(operands.output_rows(outs.at(i), layer.x, widths[i]));
  layer.next_proj = next_proj_;
  layer.next_out = next_out_;
  work_ = make_layer(layer);
  tunable_ = layer;
}

void Call::read_moe(const Arguments& given) {
  Operands& operands = results_.emplace_back(given["x"], dtype_beside_fp8_x(given));
  MoeArguments moe = read_moe_arguments(operands, given);
  moe.out = operands.output_rows(given["out"], moe.x, moe.down.rows);
  if (given.has("workspace") && given["workspace"].is_given())
    workspace_ = read_workspace(given["workspace"], operands.x());
  work_ = make_experts(moe);
  tunable_ = moe;
}

void Call::read_grouped_gemm(const Arguments& given) {
  const std::vector<Argument> inputs = given["inputs"].items();
  const std::vector<Argument> weights = given["weights"].items();
  const Argument all_outs = given["outs"];
  const auto outs = all_outs.is_given() ? all_outs.items() : std::vector(inputs.size(), all_outs);
  if (weights.size() != inputs.size() || outs.size() != inputs.size()) {
    refuse("grouped_gemm", "got {} inputs, {} weights and {} outputs, but takes as many of each",
           inputs.size(), weights.size(), outs.size());
  }
  std::vector<ConstMatrix> input_views;
  std::vector<Matrix> out_views;
  results_.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (all_outs.is_given() && !outs[i].is_given()) outs[i].refuse_class("a torch.Tensor");
    Operands& group = results_.emplace_back(inputs[i]);
    input_views.push_back(group.input_rows(group.x()));
    weights_.add(group, weights[i]);
    out_views.push_back(group.output_rows(outs[i], input_views[i], weights_.outputs()));
    group.x().require_like(results_[0].x());
  }
  const DType dtype = results_.empty() ? DType::kBFloat16 : results_[0].x().dtype();
  work_ = make_groups({dtype, input_views, weights_.matrices, out_views, weights_.scales});
}

Work Call::work() const {
  return std::visit([](const auto& each) -> Work { return each; }, work_);
}

bool Call::needs_gradient() const {
  return std::ranges::any_of(results_,
                             [](const Operands& each) { return !each.differentiable().empty(); });
}

nb::object Call::run(const Overrides& overrides, std::optional<Workspace> workspace) {
  if (!results_.empty()) launch(overrides, workspace ? workspace : workspace_);
  return finish();
}

nb::object Call::run_by(const std::function<void(const WorkspaceSource&)>& launch) {
  {
    std::optional<Scratch> scratch;
    const nb::gil_scoped_release released;
    launch([&](std::size_t bytes) {
      const nb::gil_scoped_acquire acquired;
      return scratch.emplace(bytes, execution_, results_[0].x().object()).workspace();
    });
  }
  return finish();
}

nb::object Call::finish() {
  if (std::holds_alternative<Chain>(work_) || std::holds_alternative<Experts>(work_))
    return results_[0].finish();
  nb::list all;
  for (Operands& result : results_) {
    for (std::size_t i = 0; i < result.output_count(); ++i) all.append(result.finish(i));
  }
  return all;
}

void Call::launch(const Overrides& overrides, std::optional<Workspace> workspace) {
  if (workspace) {
    Execution execution = execution_;
    execution.workspace = *workspace;
    const nb::gil_scoped_release released;
    return tilepipe::run(work(), execution, overrides);
  }
  const auto run_once = [&](PreparedCall& prepared) {
    const Scratch scratch(prepared.workspace_bytes(), execution_, results_[0].x().object());
    const nb::gil_scoped_release released;
    prepared.run(scratch.workspace(), execution_.stream);
  };
  if (const auto* chain = std::get_if<Chain>(&work_); chain && !overrides.needs_own_kernel())
    return run_once(RecentCall(*chain, execution_).prepared());
  PreparedCall prepared(work(), execution_, overrides);
  run_once(prepared);
}

}  // namespace tilepipe::python
