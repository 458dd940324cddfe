#include "program/chain_parts.hpp"

#include <algorithm>

#include "core/view.hpp"

namespace tilepipe {

bool must_expand(const Layer& layer, bool takes_quantized) {
  if (!layer.scales && !layer.gate_scales) return false;
  if (!takes_quantized || is_empty(layer.weight)) return true;
  // One instruction multiplies the gate and up together.
  return layer.gate && (main_loop_of(layer.gate_scales) != layer.main_loop() ||
                        layer.gate_scales->scales.format != layer.scales->scales.format);
}

bool is_one_part(const Chain& chain, bool takes_quantized) {
  const MainLoop first = chain.layers().front().main_loop();
  return std::ranges::all_of(chain.layers(), [&](const Layer& layer) {
    return layer.main_loop() == first && !must_expand(layer, takes_quantized);
  });
}

ChainParts cut_into_parts(const Chain& chain, bool takes_quantized, Arena& arena) {
  ChainParts parts{{}, {chain}};
  parts.chains.back().layer_count = 0;
  for (Layer layer : chain.layers()) {
    if (must_expand(layer, takes_quantized)) expand(layer, chain.dtype, arena, parts.expansions);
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
