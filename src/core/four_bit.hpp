// What 4-bit codes stand for, and the rules that choose them. The host and a GPU run this same
// code, and give the same bits. Positions count values, of which a byte holds two.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/wide.hpp"

namespace tilepipe::four_bit {

using fp8::Position;

inline constexpr int kLargestCode = 15;
/// Of INT4 without zero points.
inline constexpr int kMiddleCode = 8;
inline constexpr float kLargestE2M1 = 6;

/// A sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
TILEPIPE_HOST_DEVICE float decode_e2m1(std::uint32_t code) {
  const std::uint32_t halves = 0xC8643210 >> 4 * (code & 7) & 15;
  return static_cast<float>(halves) * (code < 8 ? 0.5F : -0.5F);
}

/// Rounds to nearest, ties to even, and saturates. NaN becomes a zero.
TILEPIPE_HOST_DEVICE std::uint32_t encode_e2m1(float value) {
  const float size = fabsf(value);
  const int code = int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} + int{size >= 1.75F} +
                   int{size > 2.5F} + int{size >= 3.5F} + int{size > 5};
  return (value < 0 ? 8 : 0) | code;
}

/// The values of one row that share a scale.
struct Group {
  bool is_integer;
  float zero_point;
  float scale;

  [[nodiscard]] TILEPIPE_HOST_DEVICE float value_of(std::uint32_t code) const {
    return (is_integer ? static_cast<float>(code) - zero_point : decode_e2m1(code)) * scale;
  }
  [[nodiscard]] TILEPIPE_HOST_DEVICE std::uint32_t code_of(float value) const {
    const float steps = value / scale;
    if (!is_integer) return encode_e2m1(steps);
    return static_cast<std::uint32_t>(fminf(fmaxf(rintf(steps) + zero_point, 0), kLargestCode));
  }
};

TILEPIPE_HOST_DEVICE Position group_position(Recipe recipe, Position at) {
  return {at.matrix, at.row, at.column >> trait<&FormatTraits::column_shift>(recipe)};
}

TILEPIPE_HOST_DEVICE Group group_at(const ConstScales& scales, Position at) {
  const Position group = group_position(scales.recipe, at);
  const std::int64_t offset = fp8::offset_in(scales, group);
  const ConstSecondary& secondary = scales.secondary;
  const ScaleType type = trait<&FormatTraits::scale_type>(scales.recipe);
  if (type == ScaleType::kWide) {
    const auto* zero_points = static_cast<const std::uint8_t*>(secondary.data);
    const int zero_point =
        zero_points == nullptr ? kMiddleCode : zero_points[fp8::offset_in(secondary, group)];
    return {true, static_cast<float>(zero_point),
            read_wide(scales.data, scales.scale_type, offset)};
  }
  const std::uint8_t byte = static_cast<const std::uint8_t*>(scales.data)[offset];
  if (type == ScaleType::kE8M0) return {false, 0, fp8::decode_e8m0(byte)};
  const float global =
      static_cast<const float*>(secondary.data)[fp8::offset_in(secondary, {at.matrix, at.row, 0})];
  return {false, 0, fp8::decode(Fp8Format::kE4M3, byte) * global};
}

TILEPIPE_HOST_DEVICE std::uint32_t code_at(const ConstMatrices& bytes, Position at) {
  const std::int64_t offset = fp8::offset_in(bytes, {at.matrix, at.row, at.column >> 1});
  return static_cast<const std::uint8_t*>(bytes.data)[offset] >> 4 * (at.column & 1) & 15;
}

/// Of the finite ones among some values, and of zero.
struct Range {
  float least = 0;
  float most = 0;
  bool is_finite = true;  ///< None was left out.

  [[nodiscard]] TILEPIPE_HOST_DEVICE float peak() const { return fabsf(fmaxf(most, -least)); }
};

TILEPIPE_HOST_DEVICE float source_at(const QuantizeArguments& job, Position at) {
  return read_wide(job.source.data, job.type, fp8::offset_in(job.source, at));
}

/// Of up to `count` values of a row, from `at` on.
TILEPIPE_HOST_DEVICE Range range_of(const QuantizeArguments& job, Position at, std::int64_t count) {
  Range range;
  for (const auto end = smaller(job.source.columns, at.column + count); at.column < end;
       ++at.column) {
    const float value = source_at(job, at);
    if (fp8::magnitude_bits(value) >= fp8::kFloatInfinityBits) {
      range.is_finite = false;
    } else {
      range.least = fminf(range.least, value);
      range.most = fmaxf(range.most, value);
    }
  }
  return range;
}

/// The group with the matrix's peak then gets E4M3's largest scale. It never falls as the peak
/// rises. Times E4M3's least number it is still normal.
TILEPIPE_HOST_DEVICE float global_scale_for(float peak) {
  return fmaxf(peak / (kLargestE2M1 * fp8::encoding_of(Fp8Format::kE4M3).largest), 0x1p-117F);
}

TILEPIPE_HOST_DEVICE float* global_scale_at(const Scales& scales, std::int64_t matrix) {
  return static_cast<float*>(scales.secondary.data) + matrix * scales.secondary.matrix_stride;
}

/// The 16 codes span the range, or without zero points the peak on both sides.
TILEPIPE_HOST_DEVICE void choose_integer_scale(const Scales& scales, Position group, Range range) {
  const bool has_zero_points = scales.secondary.data != nullptr;
  // In halves, because the whole span may overflow.
  const float half_span = has_zero_points ? range.most / 2 - range.least / 2 : range.peak();
  const float least = scales.scale_type == WideType::kFloat16 ? 0x1p-24F : fp8::kLeastScale;
  const float scale = fmaxf(half_span / (kLargestCode / 2.0F), least);
  const std::int64_t offset = fp8::offset_in(scales, group);
  write_wide(scales.data, scales.scale_type, offset,
             range.is_finite ? scale : fp8::float_of(fp8::kFloatNanBits));
  if (!has_zero_points) return;
  const Group from_zero{true, 0, read_wide(scales.data, scales.scale_type, offset)};
  static_cast<std::uint8_t*>(scales.secondary.data)[fp8::offset_in(scales.secondary, group)] =
      static_cast<std::uint8_t>(from_zero.code_of(-range.least));
}

/// No code stands for NaN or infinity, so a group that has one gets NaN as its scale.
TILEPIPE_HOST_DEVICE void choose_scale(const Scales& scales, Position group, Range range) {
  const ScaleType type = trait<&FormatTraits::scale_type>(scales.recipe);
  if (type == ScaleType::kWide) return choose_integer_scale(scales, group, range);
  std::uint8_t& byte = static_cast<std::uint8_t*>(scales.data)[fp8::offset_in(scales, group)];
  if (type == ScaleType::kE8M0) {
    byte = range.is_finite ? fp8::e8m0_scale(kLargestE2M1, fp8::bits_of(range.peak()))
                           : fp8::kNanScaleByte;
    return;
  }
  const float scale = range.peak() / kLargestE2M1 / *global_scale_at(scales, group.matrix);
  const float least = fp8::encoding_of(Fp8Format::kE4M3).least_subnormal;
  byte = range.is_finite ? fp8::encode(Fp8Format::kE4M3, fmaxf(scale, least)) : fp8::kNanCode;
}

/// Writes the scale and the codes of the group that starts at `at`. Its global scale must be there.
TILEPIPE_HOST_DEVICE void quantize_group(const QuantizeArguments& job, Position at) {
  const auto& [bytes, scales] = job.out;
  const std::int64_t width = trait<&FormatTraits::block_columns>(scales.recipe);
  choose_scale(scales, group_position(scales.recipe, at), range_of(job, at, width));
  const Group group = group_at(scales, at);
  for (const auto end = smaller(job.source.columns, at.column + width); at.column < end;
       at.column += 2) {
    const std::uint32_t even = group.code_of(source_at(job, at));
    const std::uint32_t odd = group.code_of(source_at(job, {at.matrix, at.row, at.column + 1}));
    const std::int64_t offset = fp8::offset_in(bytes, {at.matrix, at.row, at.column / 2});
    static_cast<std::uint8_t*>(bytes.data)[offset] = static_cast<std::uint8_t>(odd << 4 | even);
  }
}

}  // namespace tilepipe::four_bit

namespace tilepipe {

/// A value of a weight of any recipe, in FP32.
TILEPIPE_HOST_DEVICE float value_of(const ConstMatrix& weight, const WeightScales& scales,
                                    std::int64_t row, std::int64_t column) {
  const ConstMatrices bytes{
      weight.data, 1, weight.rows, weight.columns, 0, weight.row_stride, weight.column_stride};
  const fp8::Position stored{0, scales.first_row + row * scales.row_step, column};
  if (trait<&FormatTraits::bits>(scales.scales.recipe) == 4)
    return four_bit::group_at(scales.scales, stored)
        .value_of(four_bit::code_at(bytes, {0, row, column}));
  const auto code =
      static_cast<const std::uint8_t*>(bytes.data)[fp8::offset_in(bytes, {0, row, column})];
  return fp8::decode(scales.scales.format, code) * fp8::scale_of(scales.scales, stored);
}

}  // namespace tilepipe
