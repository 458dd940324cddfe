// Swaps the operands that a back end cannot read in place for copies in the workspace.
#pragma once

#include <optional>
#include <vector>

#include "core/experts.hpp"
#include "core/passes.hpp"

namespace tilepipe {

/// In `chain` no size is zero and every matrix has aligned rows, except that a layer's weights may
/// have aligned columns instead if they have 16 bits. Scales have readable rows. A one-layer
/// chain does not write to its x.
struct StagedChain {
  Chain chain;
  std::vector<Copy> before = {};
  std::optional<Copy> after = std::nullopt;
  /// Its target is the chain's x.
  std::optional<RowNorm> norm = std::nullopt;
};

/// Plans a copy with aligned rows, and returns it.
Matrix copy_in(const ConstMatrix& source, std::vector<Copy>& copies, Arena& arena);

/// Gives aligned rows that may be read to the end of their last 16 bytes.
ConstMatrix stage_rows(const ConstMatrix& view, std::vector<Copy>& copies, Arena& arena);
/// The same for a norm's weight.
Norm stage_norm(Norm norm, std::vector<Copy>& copies, Arena& arena);

/// If a kernel cannot write `out`, it moves to the workspace, and this copy brings it back.
std::optional<Copy> stage_output(Matrix& out, Arena& arena);

/// Gives aligned rows to `count` weights that lie `stride` apart, and returns their new stride.
std::int64_t stage_weight(ConstMatrix& weight, std::int64_t element_bytes,
                          std::vector<Copy>& copies, Arena& arena, int count = 1,
                          std::int64_t stride = 0);

/// The same for a dense layer, unless it is read transposed.
void stage_weights(Layer& layer, std::vector<Copy>& copies, Arena& arena);

/// The same for every expert.
void stage_weights(Experts& experts, std::vector<Copy>& copies, Arena& arena);

/// Plans the pass that gives `x` to a layer with that main loop.
RowNorm take_row_pass(Arena& arena, const ConstMatrix& x, MainLoop main_loop);

/// The chain must be one part (chain_parts.hpp), and its output must not be empty.
StagedChain stage_operands(const Chain& chain, Arena& arena);

/// As StagedChain, for every expert.
struct StagedExperts {
  Experts experts;
  std::vector<Copy> before = {};
  std::optional<Copy> after = std::nullopt;
  /// Runs on its own, before the sort. Its target is the chain's x.
  std::optional<RowNorm> norm = std::nullopt;
  Expansions expansions = {};  ///< They run first.
  TokenScales x_scales = {};
  /// The first layer as given, if its gate and up alternate in [in, out] order. No tile's loads can
  /// part those, so it has become one plain product, and a pass applies the gate.
  std::optional<Layer> interleaved = std::nullopt;
};

/// Whether the route would multiply FP8 activations, and can gather those of `x` and their scales.
bool takes_fp8_x(const Experts& experts, bool takes_quantized);

/// There must be an expert, a slot and an output column. Quantised weights are expanded unless the
/// route takes them, and can take both layers in one main loop. An FP8 x needs takes_fp8_x().
StagedExperts stage_operands(const Experts& experts, bool takes_quantized, Arena& arena);

}  // namespace tilepipe
