// The small passes around a GEMM: copies, and the pass over its input rows.
#pragma once

#include "core/activation.hpp"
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
  /// Multiplies t. Only gathered tokens may have another, and their scales need no alignment.
  int token_stride = 1;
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
  float offset = 0;         ///< Added to the weight.
};

/// out = act(gate + gate_bias) * (value + bias), or act(value + bias) without a gate. An operand
/// with no data is absent. `out` is row-major, and may be either input.
struct Pointwise {
  ConstMatrix value = {};
  ConstMatrix gate = {};
  ConstVector bias = {};
  ConstVector gate_bias = {};
  Matrix out = {};
  ClampSteps clamp = {};
};

/// The residual stream's step between two branches:
///
///     out = residual + branch_norm(input), normed = norm(out)
///
/// A view with no data is left out. `out` has none only if it would equal `input`. All rows, and
/// the norms' weights, are aligned and may be accessed to the end of their last 16 bytes.
struct AddNorm {
  ConstMatrix input = {};
  Norm branch_norm = {};
  ConstMatrix residual = {};
  Matrix out = {};
  Norm norm = {};
  Matrix normed = {};
};

}  // namespace tilepipe
