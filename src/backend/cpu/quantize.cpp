#include "backend/cpu/quantize.hpp"

#include <algorithm>
#include <utility>

#include "core/four_bit.hpp"

namespace tilepipe::cpu {
namespace {

using fp8::Position;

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
  const auto read = [&](Position at) {
    return read_wide(source.data, type, fp8::offset_in(source, at));
  };
  for_each_block(source, scales.recipe, [&](Position first, auto each) {
    std::uint32_t peak = 0;
    each([&](Position at) {
      const float value = read(at);
      peak =
          std::max(peak, is_e8m0 ? fp8::magnitude_bits(value) : fp8::finite_magnitude_bits(value));
    });
    const std::int64_t offset = fp8::scale_offset(scales, first);
    if (is_e8m0) {
      static_cast<std::uint8_t*>(scales.data)[offset] =
          fp8::e8m0_scale(fp8::encoding_of(scales.format).largest, peak);
    } else {
      static_cast<float*>(scales.data)[offset] = fp8::float_scale(scales.format, peak);
    }
    const float scale = fp8::scale_of(scales, first);
    each([&](Position at) {
      bytes[fp8::offset_in(out.bytes, at)] = fp8::encode(scales.format, read(at) / scale);
    });
  });
}

void quantize_to_four_bits(const QuantizeArguments& job) {
  const Scales& scales = job.out.scales;
  const bool has_global_scale = traits(scales.recipe).has_global_scale;
  for (std::int64_t matrix = 0; has_global_scale && matrix < job.source.count; ++matrix) {
    float peak = 0;
    for (std::int64_t row = 0; row < job.source.rows; ++row)
      peak = std::max(peak, four_bit::range_of(job, {matrix, row, 0}, kWhole).peak());
    *four_bit::global_scale_at(scales, matrix) = four_bit::global_scale_for(peak);
  }
  for_each_block(job.source, scales.recipe, [&](Position first, auto /*each*/) {
    if (first.column < job.source.columns) four_bit::quantize_group(job, first);
  });
}

}  // namespace

void quantize(const QuantizeArguments& arguments) {
  if (traits(arguments.out.scales.recipe).bits == 4) return quantize_to_four_bits(arguments);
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
  const bool has_four_bits = traits(scales.recipe).bits == 4;
  const auto write = [&](Position at, float value) {
    write_wide(arguments.out.data, arguments.type, fp8::offset_in(arguments.out, at), value);
  };
  for_each_block(arguments.out, scales.recipe, [&](Position first, auto each) {
    if (has_four_bits) {
      if (first.column == arguments.out.columns) return;  // A row of no values.
      const four_bit::Group group = four_bit::group_at(scales, first);
      return each(
          [&](Position at) { write(at, group.value_of(four_bit::code_at(arguments.bytes, at))); });
    }
    const float scale = fp8::scale_of(scales, first);
    each([&](Position at) {
      write(at, fp8::decode(scales.format, bytes[fp8::offset_in(arguments.bytes, at)]) * scale);
    });
  });
}

}  // namespace tilepipe::cpu
