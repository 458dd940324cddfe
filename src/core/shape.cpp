#include "core/shape.hpp"

#include "core/staging.hpp"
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

ChainShape shape_of(const Chain& chain) {
  ChainShape shape{.tokens = chain.x.rows};
  for (const Layer& layer : chain.layers()) {
    shape.layer_storage[shape.layer_count++] = {
        layer.weight.columns,   layer.weight.rows,
        layer.gate.has_value(), is_read_transposed(layer),
        layer.activation,       layer.gate && !is_one_stride_apart(*layer.gate, layer.weight)};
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
  std::int64_t elements = shape.tokens * (layers.front().inputs + layers.back().outputs);
  for (const LayerShape& layer : layers) elements += layer.inputs * layer.weight_rows();
  return static_cast<double>(elements * kElementBytes);
}

}  // namespace tilepipe
