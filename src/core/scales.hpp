// Where a quantised value and its scale lie, for the host and for a GPU.
#pragma once

#include <cstdint>

#include "core/chain.hpp"
#include "core/fp8.hpp"

namespace tilepipe::fp8 {

inline constexpr int kBlockSide = traits(traits(MainLoop::kFp8).typical_recipe).block_rows;
inline constexpr int kMxValues = traits(traits(MainLoop::kMxfp8).typical_recipe).block_columns;

/// The values that share a scale are 2^row_shift x 2^column_shift.
struct BlockShifts {
  int row_shift;
  int column_shift;
};

TILEPIPE_HOST_DEVICE constexpr BlockShifts shifts_of(Recipe recipe) {
  return {trait<&FormatTraits::row_shift>(recipe), trait<&FormatTraits::column_shift>(recipe)};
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
  return trait<&FormatTraits::scale_type>(scales.recipe) == ScaleType::kE8M0
             ? decode_e8m0(static_cast<const std::uint8_t*>(scales.data)[offset])
             : static_cast<const float*>(scales.data)[offset];
}

TILEPIPE_HOST_DEVICE float scale_of(const WeightScales& weight, std::int64_t row,
                                    std::int64_t column) {
  return scale_of(weight.scales, {0, weight.first_row + row * weight.row_step, column});
}

}  // namespace tilepipe::fp8
