#include "backend/cpu/widen.hpp"

#include <array>

#include "backend/cpu/rows.hpp"
#include "core/four_bit.hpp"

namespace tilepipe::cpu {
namespace {

template <typename Stored, typename Convert>
void widen_with(const ConstMatrix& view, const Window& window, float* target, Convert convert) {
  for (int row = 0; row < window.rows; ++row) {
    const Stored* source = element<Stored>(view, window.row + row, window.column);
    for (int column = 0; column < window.columns; ++column)
      *target++ = convert(source[column * view.column_stride]);
  }
}

void widen_four_bits(const ConstMatrix& view, const WeightScales& scales, const Window& window,
                     float* target) {
  const std::int64_t group_size = traits(scales.scales.recipe).block_columns;
  const std::int64_t end = window.column + window.columns;
  for (std::int64_t row = window.row; row < window.row + window.rows; ++row) {
    const auto* bytes = element<std::uint8_t>(view, row, 0);
    for (std::int64_t column = window.column; column < end;) {
      const four_bit::Group group =
          four_bit::group_at(scales.scales, {0, scales.first_row + row * scales.row_step, column});
      for (const std::int64_t stop = std::min(end, column + group_size); column < stop;
           column += 2) {
        const std::uint8_t byte = bytes[column / 2 * view.column_stride];
        *target++ = group.value_of(byte & 15);
        *target++ = group.value_of(byte >> 4);
      }
    }
  }
}

}  // namespace

void widen(DType dtype, const ConstMatrix& view, const Window& window, float* target) {
  const auto widen_as = [&]<typename Number>(Number) {
    widen_with<std::uint16_t>(view, window, target, [](std::uint16_t bits) {
      return static_cast<float>(Eigen::numext::bit_cast<Number>(bits));
    });
  };
  dtype == DType::kBFloat16 ? widen_as(Eigen::bfloat16()) : widen_as(Eigen::half());
}

void widen(Fp8Format format, const ConstMatrix& view, const Window& window, float* target) {
  static const auto numbers = [] {
    std::array<std::array<float, 256>, 2> table{};
    for (const Fp8Format each : {Fp8Format::kE4M3, Fp8Format::kE5M2}) {
      for (int byte = 0; byte < 256; ++byte)
        table[static_cast<int>(each)][byte] = fp8::decode(each, static_cast<std::uint8_t>(byte));
    }
    return table;
  }();
  const float* number_of = numbers[static_cast<int>(format)].data();
  widen_with<std::uint8_t>(view, window, target,
                           [=](std::uint8_t byte) { return number_of[byte]; });
}

void widen_weight(DType dtype, const ConstMatrix& view, const std::optional<WeightScales>& scales,
                  bool applies_scales, const Window& window, float* target) {
  if (!scales) return widen(dtype, view, window, target);
  if (main_loop_of(scales) == MainLoop::k4Bit)
    return widen_four_bits(view, *scales, window, target);
  widen(scales->scales.format, view, window, target);
  if (!applies_scales) return;
  const FormatTraits format = traits(scales->scales.recipe);
  for (int row = 0; row < window.rows; ++row) {
    for (std::int64_t first = 0; first < window.columns; first += format.block_columns) {
      const float scale = fp8::scale_of(*scales, window.row + row, window.column + first);
      for (auto left = smaller(window.columns - first, format.block_columns); left > 0; --left)
        *target++ *= scale;
    }
  }
}

}  // namespace tilepipe::cpu
