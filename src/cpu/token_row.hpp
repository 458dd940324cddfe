#pragma once

#include <span>

#include "core/staging.hpp"

namespace tilepipe::cpu {

/// Writes a token's values from `first_column` on: as `dtype`, or with scales as FP8. Then they
/// must be all of each scale's values.
void store_token_row(std::span<const float> values, DType dtype, const Matrix& target,
                     const TokenScales& scales, std::int64_t row, std::int64_t first_column);

}  // namespace tilepipe::cpu
