#include "cpu/token_row.hpp"

#include <cmath>

#include "core/fp8.hpp"
#include "core/number_format.hpp"

namespace tilepipe::cpu {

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

}  // namespace tilepipe::cpu
