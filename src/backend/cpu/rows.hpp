// The passes over rows: norm, gate, scaling and quantisation of activations, and the experts'
// combine.
#pragma once

#include <span>

#include "core/passes.hpp"
#include "plan/launch_request.hpp"

namespace tilepipe::cpu {

template <typename Stored = std::uint16_t>
const Stored* element(const ConstMatrix& view, std::int64_t row, std::int64_t column) {
  return static_cast<const Stored*>(view.data) + row * view.row_stride +
         column * view.column_stride;
}

/// Writes a token's values from `first_column` on: as `dtype`, or with scales as FP8. Then they
/// must be all of each scale's values.
void store_token_row(std::span<const float> values, DType dtype, const Matrix& target,
                     const TokenScales& scales, std::int64_t row, std::int64_t first_column);

/// Those of the `count` rows from `first_row` on that exist.
void normalize(DType dtype, const RowNorm& norm, std::int64_t first_row, int count);

/// One token's row of it, or NaN.
void add_norm(DType dtype, const AddNorm& operands, int token, bool is_poisoned);

/// It has a gate and no biases.
void apply_gate(DType dtype, Activation activation, const Pointwise& operands);

void scale(const ScaledRows& rows);

/// Writes the item's weighted sum over its experts' results, or NaN if those never came.
void combine(const WeightedSum& sum, const CombineItem& item, bool is_ready);

}  // namespace tilepipe::cpu
