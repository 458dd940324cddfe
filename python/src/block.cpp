#include "block.hpp"

#include <fmt/format.h>

#include "core/refuse.hpp"

namespace tilepipe::python {
namespace {

/// Reads one block's weights, each against the first, and builds it.
class Builder {
 public:
  explicit Builder(std::string_view operation) : operation_(operation) {}

  Weight weight(std::string_view argument, nb::handle object, int index = -1) {
    Weight weight = read_weight({operation_, argument, index}, object);
    adopt(weight.values, weight.scales.has_value());
    return weight;
  }

  std::optional<ConstVector> bias(std::string_view argument, nb::handle object) {
    if (object.is_none()) return std::nullopt;
    const Tensor tensor({operation_, argument}, object);
    adopt(tensor, /*is_quantized=*/false);
    return tensor.vector();
  }

  template <typename Public, typename Weights>
  Block build(Weights weights, std::int64_t outputs, const Setup& given) const {
    if (given.dtype) weights.dtype = parse_dtype(*given.dtype);
    if (first_wide_) {
      if (given.dtype && first_wide_->dtype() != weights.dtype) {
        throw nb::type_error(fmt::format("{} is {}, but dtype asks for {}",
                                         to_string(first_wide_->label()),
                                         name(first_wide_->dtype()), *given.dtype)
                                 .c_str());
      }
      weights.dtype = first_wide_->dtype();
    }
    const ParallelSetup setup = lower(given);
    const auto build_native = [&]() -> ParallelBlock {
      const nb::gil_scoped_release released;
      if (given.overrides) return tilepipe::build(weights, setup, *given.overrides);
      return Public(weights, setup);
    };
    return {.native = build_native(),
            .operation = operation_,
            .dtype = weights.dtype,
            .outputs = outputs,
            .rank = setup.group ? std::optional(setup.group->rank) : std::nullopt,
            .gradient_anchor = requires_grad_ ? make_anchor() : nb::object()};
  }

 private:
  void adopt(const Tensor& tensor, bool is_quantized) {
    if (!first_) first_ = tensor;
    if (!is_quantized) {
      if (!first_wide_) first_wide_ = tensor;
      tensor.require_like(*first_wide_);
      requires_grad_ = requires_grad_ || tensor.requires_grad();
    }
    tensor.require_device_of(*first_);
  }

  static nb::object make_anchor() {
    return nb::module_::import_("torch").attr("empty")(0).attr("requires_grad_")();
  }

  [[nodiscard]] ParallelSetup lower(const Setup& given) const {
    const Device weights_device = first_ ? first_->device() : Device::cpu();
    ParallelSetup setup{
        .group = given.group,
        .max_tokens = given.max_tokens,
        .options = given.options,
        .share_with = given.share_with != nullptr ? &given.share_with->native : nullptr,
        .weights_device = weights_device,
        .stream = current_stream(weights_device)};
    for (const auto& device : given.devices) {
      const int* gpu = std::get_if<int>(&device);
      setup.devices.push_back(gpu != nullptr ? Processor(Device{*gpu})
                                             : Processor(std::get<Partition>(device)));
    }
    try {
      setup.strategy = parse_strategy(given.strategy);
    } catch (const InvalidArgument& error) {
      refuse(operation_, "{}", error.what());
    }
    return setup;
  }

  std::string_view operation_;
  std::optional<Tensor> first_;
  std::optional<Tensor> first_wide_;  ///< The first that is not quantised.
  bool requires_grad_ = false;
};

}  // namespace

Block build_mlp(const Setup& setup, const MlpWeightObjects& objects) {
  constexpr std::string_view kOperation = "ParallelMlp";
  Builder builder(kOperation);
  const Weight up = builder.weight("up", objects.up);
  const Weight down = builder.weight("down", objects.down);
  MlpWeights weights{
      .up = up.values.matrix(),
      .down = down.values.matrix(),
      .activation = read_activation(kOperation, objects.activation),
      .up_bias = builder.bias("up_bias", objects.up_bias),
      .gate_bias = builder.bias("gate_bias", objects.gate_bias),
      .down_bias = builder.bias("down_bias", objects.down_bias),
      .up_scales = up.scales,
      .down_scales = down.scales,
  };
  if (!objects.gate.is_none()) {
    const Weight gate = builder.weight("gate", objects.gate);
    weights.gate = gate.values.matrix();
    weights.gate_scales = gate.scales;
  }
  return builder.build<ParallelMlp>(weights, weights.down.rows, setup);
}

Block build_chain(const Setup& setup, nb::handle weights, nb::handle activation) {
  constexpr std::string_view kOperation = "ParallelChain";
  const nb::tuple tensors = read_weights(kOperation, weights);
  Builder builder(kOperation);
  std::vector<ConstMatrix> views;
  std::vector<std::optional<ConstScales>> scales;
  for (const nb::handle tensor : tensors) {
    const Weight weight = builder.weight("weights", tensor, static_cast<int>(views.size()));
    views.push_back(weight.values.matrix());
    scales.push_back(weight.scales);
  }
  const ChainWeights chain{
      .weights = views, .activation = read_activation(kOperation, activation), .scales = scales};
  return builder.build<ParallelChain>(chain, views.empty() ? 0 : views.back().rows, setup);
}

BlockCall::BlockCall(const Block& block, nb::handle input, nb::handle residual, nb::handle out)
    : Operands(block.operation, input), block_(&block.native) {
  const DType dtype = block.native.takes(x().dtype()) ? x().dtype() : block.dtype;
  x().require_for_block(dtype, block.native.device());
  call_.dtype = dtype;
  if (block.gradient_anchor.is_valid()) depend_on(block.gradient_anchor);
  call_.x = input_rows(x());
  call_.residual = residual_rows(residual);
  call_.out = output_rows(out, call_.x, block.outputs);
  call_.stream = current_stream(x().device());
}

nb::object BlockCall::run(const ParallelOverrides* overrides) {
  {
    const nb::gil_scoped_release released;
    if (overrides != nullptr) {
      tilepipe::run(*block_, call_, *overrides);
    } else {
      (*block_)(call_);
    }
  }
  return finish();
}

}  // namespace tilepipe::python
