#include "cpu/row_norm.hpp"

#include <cmath>
#include <vector>

#include "core/number_format.hpp"
#include "cpu/token_row.hpp"

namespace tilepipe::cpu {

void normalize(DType dtype, const RowNorm& norm, std::int64_t first_row, int count) {
  const std::int64_t columns = norm.source.columns;
  const auto* weight = static_cast<const std::uint16_t*>(norm.weight);
  std::vector<float> values(columns);
  for (std::int64_t row = first_row; row < smaller(first_row + count, norm.source.rows); ++row) {
    const auto* source =
        static_cast<const std::uint16_t*>(norm.source.data) + row * norm.source.row_stride;
    float squares = 0;
    for (std::int64_t i = 0; i < columns; ++i) {
      values[i] = to_float(dtype, source[i]);
      squares += values[i] * values[i];
    }
    if (weight != nullptr) {
      const float scale = 1 / std::sqrt(squares / static_cast<float>(columns) + norm.eps);
      for (std::int64_t i = 0; i < columns; ++i)
        values[i] = values[i] * scale * to_float(dtype, weight[i]);
    }
    store_token_row(values, dtype, norm.target, norm.scales, row, 0);
  }
}

}  // namespace tilepipe::cpu
