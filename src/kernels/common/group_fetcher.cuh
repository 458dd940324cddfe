// How a thread gets the scales of its two weight rows, where each group of a row has its own.
#pragma once

#include "core/four_bit.hpp"
#include "kernels/common/element.cuh"
#include "kernels/common/group_scales.hpp"
#include "kernels/ptx/tma.cuh"

namespace tilepipe::kernels {

/// The values along K that one matrix instruction takes.
inline constexpr int kSliceValues = 16;
/// Each of a row's four lanes fetches the scales of so many columns at a time.
inline constexpr int kLaneColumns = 64;
inline constexpr int kLaneSlices = kLaneColumns / kSliceValues;

/// The number whose last bit is worth one.
template <DType kDType>
inline constexpr std::uint32_t kUnits = kDType == DType::kBFloat16 ? 0x4300 : 0x6400;

/// For each row, a word for each two slices. It holds two 16-bit values: the slices' scales, or
/// with integer codes their scale and kUnits plus their zero point.
struct GroupWords {
  std::uint32_t of[2][2];
};

/// Asks L2 for the scales of some rows, if those lie together. A loader does so ahead of the math
/// warps, which could not hide DRAM's latency. One thread calls it.
TILEPIPE_DEVICE void prefetch_groups(const GroupScales& weight, int expert, int row, int rows) {
  const std::uint32_t groups = (weight.last_column >> weight.group_shift) + 1;
  const auto prefetch = [&](const GroupArray& array) {
    if (array.data == nullptr || rows <= 0 || array.row_bytes > 2 * sizeof(float) * groups) return;
    ptx::prefetch_bytes(array.data + expert * array.expert_bytes +
                            std::uint64_t{array.row_bytes} * static_cast<unsigned>(row),
                        array.row_bytes * (rows - 1) + array.group_bytes);
  };
  prefetch(weight.scales);
  prefetch(weight.secondary);
}

/// The two rows may be of two weights that differ only in where their rows start.
class GroupFetcher {
 public:
  /// What GroupWords are made of, as it was loaded.
  struct Loaded {
    std::uint32_t first[2][2];
    std::uint32_t second[2][2];
    std::uint32_t lower[2][2];  ///< The other half of an FP32 scale.
    float factors[2];
  };

  TILEPIPE_DEVICE explicit GroupFetcher(const GroupScales& layout) : layout_(layout) {}

  TILEPIPE_DEVICE void set_row(int index, const GroupScales& weight, int expert, unsigned row) {
    const auto start = [&](const GroupArray& array) {
      return ptx::pinned(array.data + expert * array.expert_bytes +
                         std::uint64_t{row} * array.row_bytes);
    };
    scales_[index] = start(weight.scales);
    secondary_[index] = start(weight.secondary);
  }

  /// For four slices from `column` on, kSpacing apart and in the order `i ^ flip`. Columns past the
  /// weight's end meet zeros, so its last group serves for them. Where experts follow one another
  /// along K, give the step's `expert`: the words then include its global scale.
  template <Codes kCodes, int kSpacing = kSliceValues>
  TILEPIPE_DEVICE Loaded fetch(int column, int flip = 0, int expert = -1) const {
    const auto group_of = [&](int slice) -> std::uint64_t {
      const int own = min(column + (slice ^ flip) * kSpacing, layout_.last_column);
      return static_cast<unsigned>(own >> layout_.group_shift);
    };
    const bool has_secondary = layout_.secondary.data != nullptr;
    const bool is_float32 = layout_.wide_type == WideType::kFloat32;
    Loaded loaded{};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint8_t* scales = scales_[row] + max(expert, 0) * layout_.scales.expert_bytes;
      const std::uint8_t* secondary =
          secondary_[row] + max(expert, 0) * layout_.secondary.expert_bytes;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const std::uint8_t* scale = scales + group_of(2 * i) * layout_.scales.group_bytes;
        std::uint32_t& first = loaded.first[row][i];
        std::uint32_t& second = loaded.second[row][i];
        if constexpr (kCodes == Codes::kInteger) {
          // In halves, as two loads into one register would wait for each other.
          first = __ldca(reinterpret_cast<const std::uint16_t*>(scale + (is_float32 ? 2 : 0)));
          ptx::load_if<2>(is_float32, scale, loaded.lower[row][i]);
          second = four_bit::kMiddleCode;
          ptx::load_if<1>(has_secondary,
                          secondary + group_of(2 * i) * layout_.secondary.group_bytes, second);
        } else {
          first = __ldca(scale);
        }
        if constexpr (kCodes == Codes::kE2M1) {
          ptx::load_if<1>(has_secondary, scales + group_of(2 * i + 1) * layout_.scales.group_bytes,
                          second);
        }
      }
      loaded.factors[row] = kCodes == Codes::kE2M1 && has_secondary && expert >= 0
                                ? __ldca(reinterpret_cast<const float*>(secondary))
                                : 1;
    }
    return loaded;
  }

  template <DType kDType, Codes kCodes>
  TILEPIPE_DEVICE GroupWords decode(const Loaded& loaded) const {
    using Element = FixedElement<kDType>;
    GroupWords words;
    const auto set_each = [&](auto word_of) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i / 2;
        words.of[row][i % 2] = word_of(loaded.first[row][i % 2], loaded.second[row][i % 2],
                                       loaded.lower[row][i % 2], loaded.factors[row]);
      }
    };
    if constexpr (kCodes == Codes::kInteger) {
      const auto join = [](std::uint32_t scale, std::uint32_t zero_point) {
        return __byte_perm(scale, kUnits<kDType> + zero_point, 0x5410);
      };
      constexpr bool kIsBf16 = kDType == DType::kBFloat16;
      if (layout_.wide_type == (kIsBf16 ? WideType::kBFloat16 : WideType::kFloat16)) {
        set_each([&](auto scale, auto zero_point, auto...) { return join(scale, zero_point); });
      } else {
        set_each([&](auto scale, auto zero_point, auto lower, float) {
          const float value = layout_.wide_type == WideType::kFloat16
                                  ? widen(DType::kFloat16, scale)
                                  : __uint_as_float(scale << 16 | lower);
          return join(Element::pack(value, 0), zero_point);
        });
      }
    } else if (kCodes == Codes::kE2M1 && layout_.scale_type == ScaleType::kE4M3) {
      set_each([](auto first, auto second, auto, float factor) {
        const float2 values = FixedElement<DType::kFloat16>::unpack(
            expand_to_halves<Fp8Format::kE4M3>(first | second << 8));
        return Element::pack(factor * values.x, factor * values.y);
      });
    } else {
      set_each([](auto byte, auto...) {
        // A shift would make zero of byte 0, which is 2^-127, and infinity of 255, which is NaN.
        const float value = __uint_as_float(max(byte << 23, 0x400000U));
        const float scale = fmaf(value, 0, value);
        return Element::pack(scale, scale);
      });
    }
    return words;
  }

  /// The global scale of a row, which the words leave to the product unless fetch() had an expert.
  TILEPIPE_DEVICE float global_scale(int row) const {
    const bool has_one = layout_.scale_type == ScaleType::kE4M3;
    return has_one ? __ldca(reinterpret_cast<const float*>(secondary_[row])) : 1;
  }

 private:
  const GroupScales& layout_;
  const std::uint8_t* scales_[2];
  const std::uint8_t* secondary_[2];
};

}  // namespace tilepipe::kernels
