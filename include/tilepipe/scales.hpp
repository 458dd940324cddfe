// What turns a matrix of bytes into a quantised weight.
#pragma once

#include <cstdint>
#include <limits>

namespace tilepipe {

/// Which values of a matrix share a scale. A value stands for its byte's number times its scale.
enum class Recipe : std::uint8_t {
  kFp8Tensor,  ///< The whole matrix.
  kFp8Row,     ///< A row.
  kFp8Block,   ///< 128 x 128 values.
  kMxfp8,      ///< 32 values of a row. The scale is one byte, which stands for 2^(byte - 127).
};

/// E4M3 reaches 448 and has no infinity. E5M2 reaches 57344, with one bit less precision.
enum class Fp8Format : std::uint8_t { kE4M3, kE5M2 };

/// As the row or matrix stride of scales: that of a dense [count, rows, columns] array of them.
inline constexpr std::int64_t kDenseStride = std::numeric_limits<std::int64_t>::min();

/// How to read a matrix of bytes, or a stack of them. Each matrix has scale_grid() scales: FP32, or
/// bytes for kMxfp8. Strides count scales.
struct ConstScales {
  Recipe recipe = Recipe::kFp8Tensor;
  Fp8Format format = Fp8Format::kE4M3;
  const void* data = nullptr;
  std::int64_t row_stride = kDenseStride;
  std::int64_t column_stride = 1;
  std::int64_t matrix_stride = kDenseStride;
};

}  // namespace tilepipe
