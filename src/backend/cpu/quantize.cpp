#include "backend/cpu/quantize.hpp"

#include <algorithm>
#include <utility>

#include "core/number_format.hpp"
#include "core/scales.hpp"

namespace tilepipe::cpu {
namespace {

using fp8::Position;

float read_wide(const ConstMatrices& view, WideType type, Position at) {
  const std::int64_t offset = fp8::offset_in(view, at);
  if (type == WideType::kFloat32) return static_cast<const float*>(view.data)[offset];
  return to_float(fp8::dtype_of(type), static_cast<const std::uint16_t*>(view.data)[offset]);
}

void write_wide(const Matrices& view, WideType type, Position at, float value) {
  const std::int64_t offset = fp8::offset_in(view, at);
  if (type == WideType::kFloat32) {
    static_cast<float*>(view.data)[offset] = value;
  } else {
    static_cast<std::uint16_t*>(view.data)[offset] = from_float(fp8::dtype_of(type), value);
  }
}

/// Calls `visit(first, each)` for every block of values that share a scale, where `each(action)`
/// calls `action` with every position in the block.
template <typename Visit>
void for_each_block(const ConstMatrices& view, Recipe recipe, Visit visit) {
  const FormatTraits format = traits(recipe);
  const ScaleGrid grid = scale_grid(recipe, view.rows, view.columns);
  for (std::int64_t matrix = 0; matrix < view.count; ++matrix) {
    for (std::int64_t block = 0; block < grid.rows * grid.columns; ++block) {
      const Position first{matrix, block / grid.columns * format.block_rows,
                           block % grid.columns * format.block_columns};
      const std::int64_t end_row = std::min(view.rows, first.row + format.block_rows);
      const std::int64_t end_column = std::min(view.columns, first.column + format.block_columns);
      visit(first, [&](auto action) {
        for (Position at = first; at.row < end_row; ++at.row) {
          for (at.column = first.column; at.column < end_column; ++at.column) action(at);
        }
      });
    }
  }
}

void quantize_into(const Quantized& out, WideType type, const ConstMatrices& source) {
  const Scales& scales = out.scales;
  const bool is_e8m0 = traits(scales.recipe).scale_type == ScaleType::kE8M0;
  auto* bytes = static_cast<std::uint8_t*>(out.bytes.data);
  for_each_block(source, scales.recipe, [&](Position first, auto each) {
    std::uint32_t peak = 0;
    each([&](Position at) {
      const float value = read_wide(source, type, at);
      peak =
          std::max(peak, is_e8m0 ? fp8::magnitude_bits(value) : fp8::finite_magnitude_bits(value));
    });
    const std::int64_t offset = fp8::scale_offset(scales, first);
    if (is_e8m0) {
      static_cast<std::uint8_t*>(scales.data)[offset] = fp8::e8m0_scale(scales.format, peak);
    } else {
      static_cast<float*>(scales.data)[offset] = fp8::float_scale(scales.format, peak);
    }
    const float scale = fp8::scale_of(scales, first);
    each([&](Position at) {
      bytes[fp8::offset_in(out.bytes, at)] =
          fp8::encode(scales.format, read_wide(source, type, at) / scale);
    });
  });
}

}  // namespace

void quantize(const QuantizeArguments& arguments) {
  ConstMatrices source = arguments.source;
  quantize_into(arguments.out, arguments.type, source);
  if (!arguments.transposed) return;
  std::swap(source.rows, source.columns);
  std::swap(source.row_stride, source.column_stride);
  quantize_into(*arguments.transposed, arguments.type, source);
}

void dequantize(const DequantizeArguments& arguments) {
  const ConstScales& scales = arguments.scales;
  const auto* bytes = static_cast<const std::uint8_t*>(arguments.bytes.data);
  for_each_block(arguments.bytes, scales.recipe, [&](Position first, auto each) {
    const float scale = fp8::scale_of(scales, first);
    each([&](Position at) {
      const float value = fp8::decode(scales.format, bytes[fp8::offset_in(arguments.bytes, at)]);
      write_wide(arguments.out, arguments.type, at, value * scale);
    });
  });
}

}  // namespace tilepipe::cpu
