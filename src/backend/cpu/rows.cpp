#include "backend/cpu/rows.hpp"

#include <cmath>
#include <limits>
#include <vector>

#include "core/fp8.hpp"
#include "core/number_format.hpp"

namespace tilepipe::cpu {

namespace {

std::vector<float> row_of(DType dtype, const ConstMatrix& view, std::int64_t row) {
  std::vector<float> values(view.columns);
  for (std::int64_t i = 0; i < view.columns; ++i)
    values[i] = to_float(dtype, *element(view, row, i));
  return values;
}

/// It does nothing without a weight.
void apply_norm(DType dtype, const Norm& norm, std::vector<float>& values) {
  const auto* weight = static_cast<const std::uint16_t*>(norm.weight.data);
  if (weight == nullptr) return;
  float squares = 0;
  for (const float value : values) squares += value * value;
  const float scale = 1 / std::sqrt(squares / static_cast<float>(values.size()) + norm.eps);
  for (float& value : values) value = value * scale * (to_float(dtype, *weight++) + norm.offset);
}

}  // namespace

void store_token_row(std::span<const float> values, DType dtype, const Matrix& target,
                     const TokenScales& scales, std::int64_t row, std::int64_t first_column) {
  const std::int64_t start = row * target.row_stride + first_column;
  if (scales.data == nullptr) {
    std::uint16_t* next = static_cast<std::uint16_t*>(target.data) + start;
    for (const float value : values) *next++ = from_float(dtype, value);
    return;
  }
  std::uint8_t* next = static_cast<std::uint8_t*>(target.data) + start;
  for (std::int64_t block = first_column / kTokenScaleValues; !values.empty(); ++block) {
    const auto own = values.first(smaller(values.size(), kTokenScaleValues));
    float peak = 0;
    for (const float value : own) peak = std::fmax(peak, std::fabs(value));
    const float scale = fp8::token_scale(peak);
    scales.data[block * scales.stride + row] = scale;
    for (const float value : own) *next++ = fp8::encode(Fp8Format::kE4M3, value * (1 / scale));
    values = values.subspan(own.size());
  }
}

void normalize(DType dtype, const RowNorm& norm, std::int64_t first_row, int count) {
  for (std::int64_t row = first_row; row < smaller(first_row + count, norm.source.rows); ++row) {
    std::vector<float> values = row_of(dtype, norm.source, row);
    apply_norm(dtype, {{norm.weight}, norm.eps, norm.offset}, values);
    store_token_row(values, dtype, norm.target, norm.scales, row, 0);
  }
}

void add_norm(DType dtype, const AddNorm& operands, int token, bool is_poisoned) {
  std::vector<float> values(operands.input.columns, std::numeric_limits<float>::quiet_NaN());
  if (!is_poisoned) {
    values = row_of(dtype, operands.input, token);
    apply_norm(dtype, operands.branch_norm, values);
    for (std::int64_t i = 0; i < operands.residual.columns; ++i)
      values[i] += to_float(dtype, *element(operands.residual, token, i));
  }
  if (operands.out.data != nullptr) store_token_row(values, dtype, operands.out, {}, token, 0);
  if (operands.normed.data == nullptr) return;
  apply_norm(dtype, operands.norm, values);
  store_token_row(values, dtype, operands.normed, {}, token, 0);
}

void apply_gate(DType dtype, Activation activation, const Pointwise& operands) {
  std::vector<float> values(operands.out.columns);
  for (std::int64_t row = 0; row < operands.out.rows; ++row) {
    for (std::int64_t i = 0; i < operands.out.columns; ++i) {
      float gate = to_float(dtype, *element(operands.gate, row, i));
      values[i] = to_float(dtype, *element(operands.value, row, i));
      operands.clamp.apply(gate, values[i]);
      values[i] *= activate(activation, gate);
    }
    store_token_row(values, dtype, operands.out, {}, row, 0);
  }
}

void scale(const ScaledRows& rows) {
  const auto widen = [&](std::uint16_t bits) { return to_float(rows.dtype, bits); };
  std::vector<float> values(rows.out.columns);
  for (int token = 0; token < rows.out.rows; ++token) {
    for (std::int64_t i = 0; i < rows.out.columns; ++i) {
      values[i] = rows.factor(token, i, widen) *
                  (rows.scales.data != nullptr
                       ? fp8::decode(Fp8Format::kE4M3, *element<std::uint8_t>(rows.x, token, i))
                       : widen(*element(rows.x, token, i)));
    }
    store_token_row(values, rows.dtype, rows.out, {}, token, 0);
    if (rows.ones != nullptr) rows.ones[token] = 1;
  }
}

void combine(const WeightedSum& sum, const CombineItem& item, bool is_ready) {
  const auto widen = [&](std::uint16_t bits) { return to_float(sum.dtype, bits); };
  const std::int64_t top_k = sum.choices.ids.columns;
  std::vector<float> accumulators(item.columns,
                                  is_ready ? 0 : std::numeric_limits<float>::quiet_NaN());
  for (int choice = 0; choice < top_k && is_ready; ++choice) {
    const int row = sum.places[item.token * top_k + choice].row;
    if (row < 0) continue;
    const float weight = sum.choices.weight(item.token, choice, widen);
    const std::uint16_t* result = element(sum.results, row, item.first_column);
    for (int i = 0; i < item.columns; ++i) accumulators[i] += weight * widen(result[i]);
  }
  store_token_row(accumulators, sum.dtype, sum.out, {}, item.token, item.first_column);
}

}  // namespace tilepipe::cpu
