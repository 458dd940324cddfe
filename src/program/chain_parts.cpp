#include "program/chain_parts.hpp"

#include <algorithm>
#include <tuple>

#include "core/view.hpp"

namespace tilepipe {

bool must_expand(const Layer& layer, bool takes_quantized) {
  if (!layer.scales && !layer.gate_scales) return false;
  if (!takes_quantized || is_empty(layer.weight)) return true;
  // One instruction multiplies the gate and up together.
  return layer.gate && (main_loop_of(layer.gate_scales) != layer.main_loop() ||
                        layer.gate_scales->scales.format != layer.scales->scales.format);
}

namespace {

/// A thread of the Hopper kernel reads the groups of a gate's row and of up's in the same way.
bool has_unlike_groups(const Layer& layer) {
  if (!layer.gate_scales || !traits(layer.main_loop()).widens_weights()) return false;
  const auto layout = [](const ConstScales& scales) {
    return std::tuple(scales.recipe, scales.scale_type, scales.column_stride,
                      scales.secondary.data == nullptr ? -1 : scales.secondary.column_stride);
  };
  return layout(layer.gate_scales->scales) != layout(layer.scales->scales);
}

}  // namespace

bool is_one_part(const Chain& chain, bool takes_quantized) {
  const MainLoop first = chain.layers().front().main_loop();
  return std::ranges::all_of(chain.layers(), [&](const Layer& layer) {
    return layer.main_loop() == first && !must_expand(layer, takes_quantized) &&
           !has_unlike_groups(layer);
  });
}

ChainParts cut_into_parts(const Chain& chain, bool takes_quantized, Arena& arena) {
  ChainParts parts{{}, {chain}};
  parts.chains.back().layer_count = 0;
  for (Layer layer : chain.layers()) {
    if (must_expand(layer, takes_quantized) || has_unlike_groups(layer))
      expand(layer, chain.dtype, arena, parts.expansions);
    if (Chain& before = parts.chains.back();
        before.layer_count > 0 && before.layers().back().main_loop() != layer.main_loop()) {
      const Matrix between = arena.take_matrix(chain.x.rows, layer.inputs());
      before.out = between;
      before.residual = std::nullopt;
      parts.chains.push_back({.operation = chain.operation,
                              .dtype = chain.dtype,
                              .x = between,
                              .residual = chain.residual,
                              .out = chain.out});
    }
    Chain& last = parts.chains.back();
    last.layer_storage[last.layer_count++] = layer;
  }
  return parts;
}

}  // namespace tilepipe
