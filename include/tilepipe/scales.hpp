// What turns a matrix of bytes into a quantised weight.
#pragma once

#include <cstdint>
#include <limits>

namespace tilepipe {

/// Which values of a matrix share a scale. A value stands for its code's number times its scale.
/// A byte holds one FP8 code, or two 4-bit codes, of which the lower is that of the even column.
enum class Recipe : std::uint8_t {
  kFp8Tensor,  ///< The whole matrix.
  kFp8Row,     ///< A row.
  kFp8Block,   ///< 128 x 128 values.
  kMxfp8,      ///< 32 values of a row. The scale is one byte, which stands for 2^(byte - 127).
  kInt4,       ///< 128 values of a row. A code stands for itself less the zero point.
  kInt4Group64,
  kInt4Group32,
  kInt4Row,
  kMxfp4,  ///< As kMxfp8, with E2M1 codes.
  kNvfp4,  ///< 16 E2M1 values of a row. The scale is an E4M3 byte times a global scale.
};

/// E4M3 reaches 448 and has no infinity. E5M2 reaches 57344, with one bit less precision.
enum class Fp8Format : std::uint8_t { kE4M3, kE5M2 };

/// The format of values that are not quantised.
enum class WideType : std::uint8_t { kBFloat16, kFloat16, kFloat32 };

/// As the row or matrix stride of scales: that of a dense [count, rows, columns] array of them.
inline constexpr std::int64_t kDenseStride = std::numeric_limits<std::int64_t>::min();

/// What a 4-bit recipe keeps beside its scales. Strides count its elements.
///
/// INT4: a zero point for each scale, as a byte from 0 to 16. With no data, all are 8.
/// kNvfp4: the FP32 global scale of each row. By default all rows of a matrix share one.
struct ConstSecondary {
  const void* data = nullptr;
  std::int64_t row_stride = kDenseStride;
  std::int64_t column_stride = 1;
  std::int64_t matrix_stride = kDenseStride;

  friend bool operator==(const ConstSecondary&, const ConstSecondary&) = default;
};

/// How to read a matrix of bytes, or a stack of them. Each matrix has scale_grid() scales: bytes
/// for kMxfp8, kMxfp4 and kNvfp4, and otherwise of `scale_type`. Strides count scales.
struct ConstScales {
  Recipe recipe = Recipe::kFp8Tensor;
  Fp8Format format = Fp8Format::kE4M3;  ///< Only FP8 recipes may change it.
  const void* data = nullptr;
  std::int64_t row_stride = kDenseStride;
  std::int64_t column_stride = 1;
  std::int64_t matrix_stride = kDenseStride;
  WideType scale_type = WideType::kFloat32;  ///< Only INT4 may change it.
  ConstSecondary secondary = {};

  friend bool operator==(const ConstScales&, const ConstScales&) = default;
};

}  // namespace tilepipe
