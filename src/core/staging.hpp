// Swaps the operands that a back end cannot read in place for copies in the workspace.
#pragma once

#include <optional>
#include <vector>

#include "core/arena.hpp"
#include "core/chain.hpp"

namespace tilepipe {

/// A TMA store clips rows to whole 16-byte units.
inline constexpr std::int64_t kStoreUnit = 16 / kElementBytes;

/// A source with no data fills the target with zeros.
struct Copy {
  ConstMatrix source;
  Matrix target;
  std::int64_t element_bytes = kElementBytes;  ///< 1 or 2.
};

/// The values of a token that share a scale.
inline constexpr int kTokenScaleValues = 128;

/// FP8 activations are E4M3 bytes in rows that start on 128-byte lines. The scale of token t's
/// values from b * kTokenScaleValues on is data[b * stride + t]. `data` is aligned to 16 bytes, and
/// `stride` is a multiple of 8. A kernel reads and writes the scales of whole groups of 8 tokens.
struct TokenScales {
  float* data = nullptr;
  std::int64_t stride = 0;
};

inline TokenScales take_token_scales(Arena& arena, std::int64_t rows, std::int64_t columns) {
  const std::int64_t stride = round_up(rows, 8);
  const std::int64_t count = ceil_div(columns, kTokenScaleValues) * stride;
  return {static_cast<float*>(arena.take(count * sizeof(float))), stride};
}

/// The pass over x that comes before the first layer: RMSNorm, quantisation, or both. The source,
/// the weight and the target have aligned rows. The first two may be read, and the target's
/// rows written, to the end of their last 16 bytes.
struct RowNorm {
  ConstMatrix source = {};
  const void* weight = nullptr;  ///< Null for no norm.
  float eps = 0;
  Matrix target = {};
  TokenScales scales = {};  ///< With data, the target is FP8, quantised from FP32.
};

/// In `chain` no size is zero and every matrix has aligned rows, except that a layer's weights may
/// have aligned columns instead if they have 16 bits. MXFP8 scales have readable rows. A one-layer
/// chain does not write to its x.
struct StagedChain {
  Chain chain;
  std::vector<Copy> before = {};
  std::optional<Copy> after = std::nullopt;
  /// Its target is the chain's x.
  std::optional<RowNorm> norm = std::nullopt;
};

/// The layer's weights can all be read in place, and only in [in, out] order.
bool is_read_transposed(const Layer& layer);

/// The kernel reads MXFP8 scales four at a time, from dense rows.
bool has_readable_rows(const ConstScales& scales, std::int64_t matrices);

/// Room for a copy of MXFP8 scales.
Matrix take_scale_rows(Arena& arena, std::int64_t rows, std::int64_t columns);

/// Plans the pass that gives `x` to a layer of that precision.
RowNorm take_row_pass(Arena& arena, const ConstMatrix& x, Precision precision);

/// The chain must be one part (chain_parts.hpp), and its output must not be empty.
StagedChain stage_operands(const Chain& chain, Arena& arena);

}  // namespace tilepipe
