// Conversion to and from FP8 or 4 bits with scales. The calls behave as those in operations.hpp do,
// but need no workspace and ignore the options.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tilepipe/experts.hpp"
#include "tilepipe/operations.hpp"
#include "tilepipe/scales.hpp"

namespace tilepipe {

/// A writable view of `count` matrices of one shape. Strides count elements.
struct Matrices {
  void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t matrix_stride = rows * columns;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;

  // NOLINTNEXTLINE(google-explicit-constructor): as implicit as T* to const T*.
  constexpr operator ConstMatrices() const {
    return {data, count, rows, columns, matrix_stride, row_stride, column_stride};
  }
};

/// ConstSecondary, but writable. quantize() gives INT4 zero points only if it has data, and gives
/// all rows of a matrix one global scale.
struct Secondary {
  void* data = nullptr;
  std::int64_t row_stride = kDenseStride;
  std::int64_t column_stride = 1;
  std::int64_t matrix_stride = kDenseStride;

  // NOLINTNEXTLINE(google-explicit-constructor): as implicit as T* to const T*.
  constexpr operator ConstSecondary() const {
    return {data, row_stride, column_stride, matrix_stride};
  }
};

/// ConstScales, but writable.
struct Scales {
  Recipe recipe = Recipe::kFp8Tensor;
  Fp8Format format = Fp8Format::kE4M3;
  void* data = nullptr;
  std::int64_t row_stride = kDenseStride;
  std::int64_t column_stride = 1;
  std::int64_t matrix_stride = kDenseStride;
  WideType scale_type = WideType::kFloat32;
  Secondary secondary = {};

  // NOLINTNEXTLINE(google-explicit-constructor): as implicit as T* to const T*.
  constexpr operator ConstScales() const {
    return {recipe, format, data, row_stride, column_stride, matrix_stride, scale_type, secondary};
  }
};

struct ScaleGrid {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

/// The scales of one matrix of so many values. A partial block at an edge has one too.
ScaleGrid scale_grid(Recipe recipe, std::int64_t rows, std::int64_t columns);

struct Quantized {
  Matrices bytes = {};
  Scales scales = {};
};

/// The address ranges of the source and of every output must be apart.
struct QuantizeArguments {
  WideType type = WideType::kBFloat16;
  ConstMatrices source = {};  ///< [count, rows, columns]
  Quantized out = {};         ///< Of the same shape, but with half the columns for 4 bits.
  /// [count, columns, rows], on a GPU from the same pass over the source. Both must be kMxfp8.
  std::optional<Quantized> transposed = std::nullopt;
};

/// Each product of a code and its scale is rounded to FP32, and then to `type`.
struct DequantizeArguments {
  ConstMatrices bytes = {};
  ConstScales scales = {};
  WideType type = WideType::kFloat32;
  Matrices out = {};
};

void quantize(const QuantizeArguments& arguments, const Execution& execution);
void dequantize(const DequantizeArguments& arguments, const Execution& execution);

/// In lower case, such as "fp8_block".
std::string_view name(Recipe recipe);
/// "e4m3" or "e5m2".
std::string_view name(Fp8Format format);

/// The inverses of name(). They throw InvalidArgument, which lists the known names.
Recipe parse_recipe(std::string_view text);
Fp8Format parse_fp8_format(std::string_view text);

}  // namespace tilepipe
