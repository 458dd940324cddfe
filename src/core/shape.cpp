#include "core/shape.hpp"

#include "core/view.hpp"

namespace tilepipe {

std::size_t ChainShapeHash::operator()(const ChainShape& shape) const {
  constexpr std::size_t kMultiplier = 0x9E3779B97F4A7C15;
  auto hash = static_cast<std::size_t>(shape.tokens);
  for (const LayerShape& layer : shape.layers()) {
    hash = hash * kMultiplier + static_cast<std::size_t>(layer.inputs);
    hash = hash * kMultiplier + static_cast<std::size_t>(layer.weight_rows());
  }
  return hash;
}

bool is_read_transposed(const Layer& layer) {
  const auto only_transposed = [](const ConstMatrix& weight) {
    return !has_aligned_rows(weight) && has_aligned_rows(weight.transposed());
  };
  return !layer.scales && only_transposed(layer.weight) &&
         (!layer.gate || only_transposed(*layer.gate));
}

ChainShape shape_of(const Chain& chain) {
  ChainShape shape{.tokens = chain.x.rows};
  for (const Layer& layer : chain.layers()) {
    shape.layer_storage[shape.layer_count++] = {
        layer.inputs(),         layer.weight.rows,
        layer.gate.has_value(), is_read_transposed(layer),
        layer.activation,       layer.gate && !is_one_stride_apart(*layer.gate, layer.weight)};
  }
  return with_main_loop(shape, chain.layer_storage[0].main_loop());
}

ChainShape decode_shape_of(const Chain& chain) {
  ChainShape shape = shape_of(chain);
  for (int index = 0; index < chain.layer_count; ++index) {
    shape.layer_storage[index].main_loop = chain.layers()[index].main_loop();
    shape.layer_storage[index].transposed = is_read_transposed(chain.layers()[index]);
  }
  return shape;
}

ChainShape with_main_loop(ChainShape shape, MainLoop main_loop) {
  for (int index = 0; index < shape.layer_count; ++index) {
    LayerShape& layer = shape.layer_storage[index];
    layer.main_loop = main_loop;
    layer.quantizes_output =
        traits(main_loop).quantizes_activations() && index + 1 < shape.layer_count;
    if (traits(main_loop).is_quantized()) layer.transposed = layer.scattered_gate = false;
  }
  return shape;
}

ChainShape mlp_shape(std::int64_t tokens, std::int64_t hidden, std::int64_t intermediate,
                     Activation activation, bool gated) {
  return {tokens,
          2,
          {LayerShape{hidden, intermediate, gated, false, activation},
           LayerShape{intermediate, hidden}}};
}

double flops(const ChainShape& shape) {
  double total = 0;
  for (const LayerShape& layer : shape.layers()) {
    total += 2.0 * static_cast<double>(shape.tokens) *
             static_cast<double>(layer.inputs * layer.weight_rows());
  }
  return total;
}

double fewest_bytes(const ChainShape& shape) {
  const auto layers = shape.layers();
  std::int64_t bytes =
      shape.tokens * (layers.front().inputs + layers.back().outputs) * kElementBytes;
  for (const LayerShape& layer : layers) bytes += layer.weight_bytes();
  return static_cast<double>(bytes);
}

}  // namespace tilepipe
