#include "block.hpp"

#include <fmt/format.h>

namespace tilepipe::python {
namespace {

ParallelSetup read_setup(const Arguments& given, Device weights_device) {
  ParallelSetup setup{.group = given["group"].as<std::optional<Group>>(),
                      .max_tokens = given["max_tokens"].as<std::int64_t>(),
                      .options = given["options"].as<Options>(),
                      .weights_device = weights_device,
                      .stream = execution_on(weights_device).stream};
  if (const Argument other = given["share_with"]; other.is_given()) {
    setup.share_with = &other.as<const Block*>()->native;
  }
  setup.devices = read_devices(given["devices"]);
  setup.strategy = on_behalf_of(given.signature.operation, [&] {
    return parse_strategy(given["strategy"].as<std::string_view>());
  });
  return setup;
}

/// The argument decides only for a block that has no 16-bit tensor.
DType read_block_dtype(const Argument& dtype, const std::optional<Tensor>& wide) {
  const DType asked = dtype.object.is(torch().float16) ? DType::kFloat16 : DType::kBFloat16;
  if (wide && dtype.is_given() && wide->dtype() != asked) {
    wide->argument().refuse_type(
        fmt::format("is {}, but dtype asks for {}", name(wide->dtype()), name(asked)));
  }
  return wide ? wide->dtype() : asked;
}

nb::object make_anchor() {
  return nb::module_::import_("torch").attr("empty")(0).attr("requires_grad_")();
}

template <typename Public, typename Weights>
Block build_from(Weights weights, std::int64_t outputs, const TensorReader& reader,
                 const Arguments& given) {
  weights.dtype = read_block_dtype(given["dtype"], reader.first_wide());
  const ParallelSetup setup = read_setup(given, reader.device());
  const auto overrides = given["overrides"].as<std::optional<BuildOverrides>>();
  const auto build_native = [&]() -> ParallelBlock {
    const nb::gil_scoped_release released;
    if (overrides) return build(weights, setup, *overrides);
    return Public(weights, setup);
  };
  return {.native = build_native(),
          .operation = given.signature.operation,
          .dtype = weights.dtype,
          .outputs = outputs,
          .rank = setup.group ? std::optional(setup.group->rank) : std::nullopt,
          .gradient_anchor = reader.differentiable().empty() ? nb::object() : make_anchor()};
}

}  // namespace

std::vector<Processor> read_devices(const Argument& given) {
  std::vector<Processor> devices;
  for (const Argument& device : given.items()) {
    devices.push_back(nb::isinstance<Partition>(device.object)
                          ? Processor(device.as<Partition>())
                          : Processor(Device{device.as<int>()}));
  }
  return devices;
}

Block build_block(const Arguments& given) {
  // A block that is built under torch.no_grad() may be called outside it.
  TensorReader reader(/*grad_enabled=*/true);
  if (given.signature.operation == "ParallelMlp") {
    MlpWeights mlp;
    reader.mlp_weights(given, mlp);
    return build_from<ParallelMlp>(mlp, mlp.down.rows, reader, given);
  }
  WeightList list;
  for (const Argument& weight : given["weights"].items()) list.add(reader, weight);
  const ChainWeights chain{.weights = list.matrices,
                           .activation = given["activation"].activation(),
                           .scales = list.scales};
  return build_from<ParallelChain>(chain, list.outputs(), reader, given);
}

BlockCall::BlockCall(const Block& block, nb::handle input, nb::handle residual, nb::handle out)
    : Operands({block.operation, "x", input}), block_(&block.native) {
  const DType dtype = block.native.takes(x().dtype()) ? x().dtype() : block.dtype;
  x().require_for_block(dtype, block.native.device());
  call_.dtype = dtype;
  if (block.gradient_anchor.is_valid()) depend_on(block.gradient_anchor);
  call_.x = input_rows(x());
  call_.residual = residual_rows({block.operation, "residual", residual});
  call_.out = output_rows({block.operation, "out", out}, call_.x, block.outputs);
  call_.stream = execution_on(x().device()).stream;
}

nb::object BlockCall::run(const ParallelOverrides& overrides) {
  {
    const nb::gil_scoped_release released;
    tilepipe::run(*block_, call_, overrides);
  }
  return finish();
}

}  // namespace tilepipe::python
