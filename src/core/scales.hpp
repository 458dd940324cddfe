// Where a quantised value and its scale lie, for the host and for a GPU.
#pragma once

#include <cstdint>

#include "core/chain.hpp"
#include "core/fp8.hpp"

namespace tilepipe::fp8 {

inline constexpr int kBlockSide = 128;
inline constexpr int kMxValues = 32;

/// The values that share a scale are 2^row_shift x 2^column_shift.
struct BlockShifts {
  int row_shift;
  int column_shift;
};

inline constexpr int kWholeShift = 31;  ///< No size reaches 2^31.

TILEPIPE_HOST_DEVICE constexpr BlockShifts shifts_of(Recipe recipe) {
  static_assert(kBlockSide == 1 << 7 && kMxValues == 1 << 5);
  if (recipe == Recipe::kFp8Tensor) return {kWholeShift, kWholeShift};
  if (recipe == Recipe::kFp8Row) return {0, kWholeShift};
  return recipe == Recipe::kFp8Block ? BlockShifts{7, 7} : BlockShifts{0, 5};
}

TILEPIPE_HOST_DEVICE constexpr int bytes_of(WideType type) {
  return type == WideType::kFloat32 ? 4 : 2;
}

/// For the two 16-bit types.
TILEPIPE_HOST_DEVICE constexpr DType dtype_of(WideType type) {
  return type == WideType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

struct Position {
  std::int64_t matrix;
  std::int64_t row;
  std::int64_t column;
};

template <typename View>
TILEPIPE_HOST_DEVICE std::int64_t offset_in(const View& view, Position at) {
  return at.matrix * view.matrix_stride + at.row * view.row_stride + at.column * view.column_stride;
}

/// The offset of the scale of the value at `at`.
TILEPIPE_HOST_DEVICE std::int64_t scale_offset(const ConstScales& scales, Position at) {
  const BlockShifts shifts = shifts_of(scales.recipe);
  return offset_in(scales,
                   {at.matrix, at.row >> shifts.row_shift, at.column >> shifts.column_shift});
}

TILEPIPE_HOST_DEVICE float scale_of(const ConstScales& scales, Position at) {
  const std::int64_t offset = scale_offset(scales, at);
  return scales.recipe == Recipe::kMxfp8
             ? decode_e8m0(static_cast<const std::uint8_t*>(scales.data)[offset])
             : static_cast<const float*>(scales.data)[offset];
}

/// A quantised weight's value, in FP32.
TILEPIPE_HOST_DEVICE float value_of(const ConstMatrix& weight, const WeightScales& scales,
                                    std::int64_t row, std::int64_t column) {
  const auto* bytes = static_cast<const std::uint8_t*>(weight.data);
  return decode(scales.scales.format,
                bytes[row * weight.row_stride + column * weight.column_stride]) *
         scale_of(scales.scales, {0, scales.first_row + row * scales.row_step, column});
}

}  // namespace tilepipe::fp8
