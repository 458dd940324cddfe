#include "subject.hpp"

#include "measure/reference.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {

BlockSpec uneven_mlp(std::int64_t tokens) {
  return {.shape = mlp_shape(tokens, 136, 333, Activation::kSilu, true),
          .biased = true,
          .residual = true};
}

BlockSpec chain_of(int layers, std::int64_t tokens) {
  BlockSpec spec{.dtype = DType::kFloat16, .shape = {tokens, layers}};
  for (int i = 0; i < layers; ++i) {
    spec.shape.layer_storage[i] = {
        .inputs = 72 + 8 * i,
        .outputs = 80 + 8 * i,
        .transposed = i % 2 == 1,
        .activation = i + 1 < layers ? Activation::kGelu : Activation::kIdentity};
  }
  return spec;
}

Subject::Subject(const BlockSpec& spec, Device device) : spec_(spec), data_(device, spec) {}

ParallelBlock Subject::build(ParallelSetup setup, const BuildOverrides& overrides) const {
  setup.max_tokens = spec_.shape.tokens;
  setup.weights_device = data_.device();
  const Chain chain = data_.chain(0, 0);
  const Layer& first = chain.layers().front();
  const Layer& last = chain.layers().back();
  const auto stored = [](const std::optional<WeightScales>& weight) {
    return weight ? std::optional(weight->scales) : std::nullopt;
  };
  if (first.gate || spec_.biased) {
    return tilepipe::build(
        MlpWeights{spec_.dtype, first.weight, last.weight, first.activation, first.gate, first.bias,
                   first.gate_bias, last.bias, stored(first.scales), stored(first.gate_scales),
                   stored(last.scales)},
        setup, overrides);
  }
  std::vector<ConstMatrix> weights;
  for (const Layer& layer : chain.layers()) weights.push_back(layer.weight);
  return tilepipe::build(ChainWeights{spec_.dtype, weights, first.activation}, setup, overrides);
}

ParallelCall Subject::call(std::int64_t tokens) const {
  const Chain chain = data_.chain(0, tokens);
  return {chain.x, chain.residual, chain.out};
}

double Subject::error(const ParallelBlock& block, std::int64_t tokens,
                      ParallelOverrides overrides) {
  overrides.poisons = true;
  return error(call(tokens), [&] { run(block, call(tokens), overrides); });
}

double Subject::error(const ParallelCall& call, const std::function<void()>& work) {
  data_.poison_output();
  Chain chain = data_.chain(0, 0);
  chain.x = call.x;
  chain.residual = call.residual;
  chain.out = call.out;
  const SpotCheck check(data_.device(), chain);
  work();
  return check.error() / error_limit(spec_.shape);
}

std::vector<float> Subject::output(std::int64_t tokens) const {
  return spot_values(data_.device(), spec_.dtype, call(tokens).out);
}

std::vector<Processor> cpu_threads(int count) {
  return {static_cast<std::size_t>(count), Device::cpu()};
}

std::string missed_deadline_text() {
  try {
    check();
  } catch (const TimeoutError& error) {
    return error.what();
  }
  return {};
}

}  // namespace tilepipe
