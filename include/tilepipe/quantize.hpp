// Conversion to and from FP8 with scales. The calls behave as those in operations.hpp do, but need
// no workspace and ignore the options.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tilepipe/experts.hpp"
#include "tilepipe/operations.hpp"
#include "tilepipe/scales.hpp"

namespace tilepipe {

/// The format of values that are not quantised.
enum class WideType : std::uint8_t { kBFloat16, kFloat16, kFloat32 };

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

/// ConstScales, but writable.
struct Scales {
  Recipe recipe = Recipe::kFp8Tensor;
  Fp8Format format = Fp8Format::kE4M3;
  void* data = nullptr;
  std::int64_t row_stride = kDenseStride;
  std::int64_t column_stride = 1;
  std::int64_t matrix_stride = kDenseStride;

  // NOLINTNEXTLINE(google-explicit-constructor): as implicit as T* to const T*.
  constexpr operator ConstScales() const {
    return {recipe, format, data, row_stride, column_stride, matrix_stride};
  }
};

struct ScaleGrid {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

/// The scales of one matrix of this size. A partial block at an edge has one too.
ScaleGrid scale_grid(Recipe recipe, std::int64_t rows, std::int64_t columns);

struct Quantized {
  Matrices bytes = {};
  Scales scales = {};
};

/// The address ranges of the source and of every output must be apart.
struct QuantizeArguments {
  WideType type = WideType::kBFloat16;
  ConstMatrices source = {};  ///< [count, rows, columns]
  Quantized out = {};         ///< Of the same shape.
  /// [count, columns, rows], on a GPU from the same pass over the source. Both must be kMxfp8.
  std::optional<Quantized> transposed = std::nullopt;
};

/// Each product of a byte and its scale is rounded to FP32, and then to `type`.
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
