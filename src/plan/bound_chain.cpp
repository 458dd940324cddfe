#include "plan/bound_chain.hpp"

namespace tilepipe {

BoundChain bind_workspace(const Chain& chain, Arena& arena) {
  return bind_workspace(chain, shape_of(chain), arena);
}

BoundChain bind_workspace(const Chain& chain, const ChainShape& shape, Arena& arena) {
  BoundChain bound{chain, shape, {}, nullptr};
  const std::int64_t tokens = bound.shape.tokens;
  const std::int64_t padded_tokens = 2 * round_up(tokens, kTokenWidthStep);  // In any tiling.
  std::int64_t partial_floats = 0;
  for (int index = 0; index < shape.layer_count; ++index) {
    const LayerShape& layer = bound.shape.layers()[index];
    const bool stays_here = index + 1 < shape.layer_count && !layer.has_outlets;
    const std::int64_t bytes = layer.quantizes_output ? 1 : kElementBytes;
    bound.outputs[index] = stays_here ? arena.take_matrix(tokens, layer.outputs, bytes) : chain.out;
    if (stays_here && layer.quantizes_output)
      bound.output_scales[index] = take_token_scales(arena, tokens, layer.outputs);
    const std::int64_t most_splits = smaller(k_blocks(layer), kMaxSplits);
    partial_floats += (most_splits - 1) * padded_tokens * (layer.weight_rows() + kMaxTileWidth);
  }
  bound.partials = static_cast<float*>(
      arena.take(smaller(partial_floats * std::int64_t{sizeof(float)}, kMaxPartialBytes)));
  return bound;
}

}  // namespace tilepipe
