#include "core/quantization.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/quantized_weight.hpp"
#include "core/scales.hpp"
#include "core/validator.hpp"

namespace tilepipe {
namespace {

/// Checks views whose elements differ in size, each against those before it.
class StackValidator {
 public:
  enum Use : std::uint8_t { kRead, kWritten };

  StackValidator(std::string_view operation, WideType type) : operation_(operation) {
    if (type > WideType::kFloat32) {
      refuse(operation, "type {} is not a known value", static_cast<int>(type));
    }
  }

  void add(std::string_view name, const ConstMatrices& view, int element_bytes, Use use) {
    const Triple sizes = sizes_of(view);
    const Triple strides{view.matrix_stride, view.row_stride, view.column_stride};
    if (!require_strided(operation_, name, view.data, sizes, strides, element_bytes)) return;
    const auto begin = reinterpret_cast<std::uintptr_t>(view.data);
    if (use == kWritten && !is_nested(sizes, strides)) {
      refuse(operation_, "{} is [{}] with strides [{}], but must not overlap itself", name,
             fmt::join(sizes, ", "), fmt::join(strides, ", "));
    }
    const std::int64_t last =
        fp8::offset_in(view, {view.count - 1, view.rows - 1, view.columns - 1});
    const Range range{name, begin, begin + (last + 1) * element_bytes, use};
    for (const Range& other : ranges_) {
      const bool meet = range.begin < other.end && other.begin < range.end;
      if (!meet || (use == kRead && other.use == kRead)) continue;
      refuse(operation_, "{} (at {:#x}) overlaps {} (at {:#x}), but must be apart", name, begin,
             other.name, other.begin);
    }
    ranges_.push_back(range);
  }

  /// `bytes` must have been added.
  void add(std::string_view name, const ConstScales& scales, const ConstMatrices& bytes, Use use) {
    require_known(operation_, name, scales);
    const ScaleGrid grid = scale_grid(scales.recipe, bytes);
    add(name,
        {scales.data, bytes.count, grid.rows, grid.columns, scales.matrix_stride, scales.row_stride,
         scales.column_stride},
        bytes_per_scale(scales), use);
    const FormatTraits format = traits(scales.recipe);
    const auto& [data, row_stride, column_stride, matrix_stride] = scales.secondary;
    if (data == nullptr && !format.has_global_scale) return;
    if (format.has_global_scale && use == kWritten && row_stride != 0)
      refuse(operation_, "the global scales have a row_stride of {}, but it must be 0", row_stride);
    const ScaleGrid own =
        format.has_global_scale ? ScaleGrid{row_stride == 0 ? 1 : grid.rows, 1} : grid;
    add("the secondary array",
        {data, bytes.count, own.rows, own.columns, matrix_stride, row_stride, column_stride},
        format.secondary_bytes(), use);
  }

  void require_shape(std::string_view name, const ConstMatrices& view, const ConstMatrices& like,
                     std::string_view because) const {
    if (sizes_of(view) == sizes_of(like)) return;
    refuse(operation_, "{} is [{}], but must be [{}], {}", name, fmt::join(sizes_of(view), ", "),
           fmt::join(sizes_of(like), ", "), because);
  }

 private:
  using Triple = std::array<std::int64_t, 3>;

  struct Range {
    std::string_view name;
    std::uintptr_t begin;
    std::uintptr_t end;
    Use use;
  };

  static Triple sizes_of(const ConstMatrices& view) {
    return {view.count, view.rows, view.columns};
  }

  /// Each dimension steps over all of those with shorter strides.
  static bool is_nested(const Triple& sizes, const Triple& strides) {
    std::array order{0, 1, 2};
    std::ranges::sort(order, {}, [&](int dimension) { return strides[dimension]; });
    std::int64_t last = 0;
    for (const int dimension : order) {
      if (sizes[dimension] > 1 && strides[dimension] <= last) return false;
      last += (sizes[dimension] - 1) * strides[dimension];
    }
    return true;
  }

  std::string_view operation_;
  std::vector<Range> ranges_;
};

}  // namespace

ScaleGrid scale_grid(Recipe recipe, std::int64_t rows, std::int64_t columns) {
  const auto blocks = [](std::int64_t size, std::int64_t side) {
    return side == kWhole ? 1 : ceil_div(size, side);
  };
  return {blocks(rows, traits(recipe).block_rows), blocks(columns, traits(recipe).block_columns)};
}

void validate(const QuantizeArguments& arguments) {
  const auto& [type, source, out, transposed] = arguments;
  StackValidator views("quantize", type);
  views.add("source", source, fp8::bytes_of(type), StackValidator::kRead);
  const int packed = traits(out.scales.recipe).values_per_byte();
  if (source.columns % packed != 0) {
    refuse("quantize", "the source has {} columns, but {} needs an even number", source.columns,
           name(out.scales.recipe));
  }
  views.require_shape(
      "out.bytes", out.bytes, {nullptr, source.count, source.rows, source.columns / packed},
      packed == 1 ? "the shape of the source" : "a byte for two values of the source");
  views.add("out.bytes", out.bytes, 1, StackValidator::kWritten);
  views.add("out.scales", out.scales, out.bytes, StackValidator::kWritten);
  if (!transposed) return;
  for (const Recipe recipe : {out.scales.recipe, transposed->scales.recipe}) {
    if (traits(recipe).has_transpose()) continue;
    std::vector<std::string_view> able;
    for (const Recipe other : kRecipes) {
      if (traits(other).has_transpose()) able.push_back(name(other));
    }
    refuse("quantize", "recipe is {}, but must be {} to give the transpose too", name(recipe),
           fmt::join(able, " or "));
  }
  views.require_shape("transposed.bytes", transposed->bytes,
                      {nullptr, source.count, source.columns, source.rows},
                      "the shape of the transposed source");
  views.add("transposed.bytes", transposed->bytes, 1, StackValidator::kWritten);
  views.add("transposed.scales", transposed->scales, transposed->bytes, StackValidator::kWritten);
}

void validate(const DequantizeArguments& arguments) {
  const auto& [bytes, scales, type, out] = arguments;
  StackValidator views("dequantize", type);
  views.add("bytes", bytes, 1, StackValidator::kRead);
  views.add("scales", scales, bytes, StackValidator::kRead);
  const int packed = traits(scales.recipe).values_per_byte();
  views.require_shape("out", out, {nullptr, bytes.count, bytes.rows, bytes.columns * packed},
                      packed == 1 ? "the shape of the bytes" : "two values for each byte");
  views.add("out", out, fp8::bytes_of(type), StackValidator::kWritten);
}

}  // namespace tilepipe
