// A launch has one main loop, so a chain that mixes them runs as several.
#pragma once

#include <vector>

#include "core/quantized_weight.hpp"

namespace tilepipe {

/// The expansions run first, and then the chains in turn, with 16-bit activations between them.
struct ChainParts {
  Expansions expansions;
  std::vector<Chain> chains;
};

/// Whether the layer's weights need a 16-bit copy, on a route that takes quantised ones or not.
bool must_expand(const Layer& layer, bool takes_quantized);

/// Whether the chain can be staged as it is, on a route that takes quantised weights or not.
bool is_one_part(const Chain& chain, bool takes_quantized);

/// Each of the result's chains is one part.
ChainParts cut_into_parts(const Chain& chain, bool takes_quantized, Arena& arena);

}  // namespace tilepipe
