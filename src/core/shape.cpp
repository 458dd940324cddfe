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
  return with_precision(shape, chain.layer_storage[0].precision());
}

ChainShape with_precision(ChainShape shape, Precision precision) {
  for (int index = 0; index < shape.layer_count; ++index) {
    LayerShape& layer = shape.layer_storage[index];
    layer.precision = precision;
    layer.quantizes_output = precision == Precision::kFp8 && index + 1 < shape.layer_count;
    if (precision != Precision::k16Bit) layer.transposed = layer.scattered_gate = false;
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
  for (const LayerShape& layer : layers)
    bytes += layer.inputs * layer.weight_rows() * bytes_per_weight(layer.precision);
  return static_cast<double>(bytes);
}

}  // namespace tilepipe
