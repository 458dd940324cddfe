// The scales of 4-bit weights, and how a thread turns codes into 16-bit values with them.
#pragma once

#include "core/four_bit.hpp"
#include "kernels/decode/fp8.cuh"

namespace tilepipe::kernels::decode {

/// Each of a row's four lanes takes so many columns of a step, in pieces of kSliceValues.
inline constexpr int kLaneColumns = block_k(MainLoop::k4Bit) / 4;
inline constexpr int kLanePieces = kLaneColumns / kSliceValues;

/// The piece that a lane takes in that turn. In this order no two lanes meet in a bank, for either
/// operand.
TILEPIPE_DEVICE int piece_in_turn(int turn, int lane) {
  return turn ^ lane % 4;
}

/// Turns the codes of one group into values of kDType. An E4M3 scale is multiplied by `factor`.
template <DType kDType, ScaleType kScaleType>
class GroupDecoder {
 public:
  TILEPIPE_DEVICE GroupDecoder(std::uint32_t scale, std::uint32_t zero_point, float factor,
                               WideType type)
      : zero_(kUnits | zero_point * 0x10001) {
    float value;
    if constexpr (kScaleType == ScaleType::kE4M3) {
      value =
          factor * FixedElement<DType::kFloat16>::widen(expand_to_halves<Fp8Format::kE4M3>(scale));
    } else if constexpr (kScaleType == ScaleType::kE8M0) {
      value = fp8::decode_e8m0(scale);
    } else {
      value = type == WideType::kFloat32 ? __uint_as_float(scale)
                                         : kernels::widen(fp8::dtype_of(type), scale);
    }
    scale_ = FixedElement<kDType>::pack(value, value);
  }

  /// The two values of that byte of `word`.
  TILEPIPE_DEVICE std::uint32_t pair(std::uint32_t word, int byte) const {
    // Each half then starts with its code.
    const std::uint32_t codes = __byte_perm(word, word >> 4, 0x400 + 0x101 * byte);
    Pair numbers;
    if constexpr (kScaleType == ScaleType::kWide) {
      numbers = __hsub2_rn(as_pair((codes & 0x000F000F) | kUnits), as_pair(zero_));
    } else {
      // With its exponent in the lowest bits of theirs, a code is its number times their least
      // normal one.
      constexpr int kShift = kIsBf16 ? 6 : 9;
      constexpr std::uint32_t kInverse = kIsBf16 ? 0x7E807E80 : 0x74007400;
      const std::uint32_t tiny = (codes << 12 & 0x80008000) | (codes << kShift & 0x70007 << kShift);
      numbers = __hmul2_rn(as_pair(tiny), as_pair(kInverse));
    }
    const Pair values = __hmul2_rn(numbers, as_pair(scale_));
    return reinterpret_cast<const std::uint32_t&>(values);
  }

 private:
  static constexpr bool kIsBf16 = kDType == DType::kBFloat16;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;
  /// Twice the number whose last bit is worth one.
  static constexpr std::uint32_t kUnits = kIsBf16 ? 0x43004300 : 0x64006400;

  static TILEPIPE_DEVICE Pair as_pair(std::uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }

  std::uint32_t zero_;
  std::uint32_t scale_;
};

/// What a thread's two rows need in one step, as it was loaded and in the order of the turns.
template <ScaleType kScaleType>
struct StepGroups {
  static constexpr int kCount = kScaleType == ScaleType::kE4M3 ? kLanePieces : kLanePieces / 2;
  static constexpr int kTurns = kLanePieces / kCount;  ///< For each group.

  std::uint32_t scales[2][kCount];
  std::uint32_t zero_points[2][kCount];
  float factors[2];
};

/// Reads scales where they lie, with any strides. Neighbouring steps find theirs in L1.
template <typename Block>
class GroupFetcher {
 public:
  /// `warp` is among the math warps.
  TILEPIPE_DEVICE GroupFetcher(const Block& block, const Task& work, int warp)
      : block_(block), work_(work), weight_(weight_of(block, work, warp)) {
    const DecodeStageSchedule& stage = block.schedule().stages[work.stage];
    const int row = work.column_tile * stage.tile_columns + warp % 4 * kWarpRows + block.lane / 4 +
                    (stage.panels == Panels::kRows ? warp / 4 * stage.panel_rows : 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint64_t own = static_cast<unsigned>(min(row + 8 * i, stage.outputs - 1));
      scales_[i] = ptx::pinned(weight_.scales.data + own * weight_.scales.row_bytes);
      secondary_[i] = ptx::pinned(weight_.secondary.data + own * weight_.secondary.row_bytes);
    }
    last_column_ = stage.inputs - 1;
  }

  TILEPIPE_DEVICE const FourBitWeight& weight() const {
    return weight_;
  }

  /// One step is too short to hide DRAM's latency.
  TILEPIPE_DEVICE void prefetch() const {
    constexpr int kLineBytes = 128;
    const GroupArray& scales = weight_.scales;
    if (scales.group_bytes > sizeof(float)) return;
    const int last = (last_column_ >> weight_.group_shift) * static_cast<int>(scales.group_bytes);
    const int expert = block_.expert_in(work_, block_.place_of(work_, 0).slot);
#pragma unroll 1
    for (int offset = block_.lane % 4 * kLineBytes; offset <= last; offset += 4 * kLineBytes) {
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::prefetch_line(scales_of(expert, i) + offset);
    }
  }

  /// Columns past the weight's end meet zeros, so its last group serves for them.
  template <ScaleType kScaleType>
  TILEPIPE_DEVICE StepGroups<kScaleType> fetch(int step) const {
    using Groups = StepGroups<kScaleType>;
    const StepPlace place = block_.place_of(work_, step);
    const int expert = block_.expert_in(work_, place.slot);
    const auto& [scales, secondary, group_shift, scale_type, wide_type] = weight_;
    Groups groups{};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if constexpr (kScaleType == ScaleType::kE4M3)
        groups.factors[row] = has_one_expert() ? 1 : global_scale(expert, row);
#pragma unroll
      for (int i = 0; i < Groups::kCount; ++i) {
        const int column = place.column + block_.lane % 4 * kLaneColumns +
                           piece_in_turn(i * Groups::kTurns, block_.lane) * kSliceValues;
        const std::uint64_t group = static_cast<unsigned>(min(column, last_column_) >> group_shift);
        const std::uint8_t* scale = scales_of(expert, row) + group * scales.group_bytes;
        if constexpr (kScaleType == ScaleType::kWide) {
          groups.scales[row][i] = wide_type == WideType::kFloat32
                                      ? __ldca(reinterpret_cast<const std::uint32_t*>(scale))
                                      : __ldca(reinterpret_cast<const std::uint16_t*>(scale));
          groups.zero_points[row][i] =
              secondary.data == nullptr
                  ? four_bit::kMiddleCode
                  : __ldca(secondary_of(expert, row) + group * secondary.group_bytes);
        } else {
          groups.scales[row][i] = __ldca(scale);
        }
      }
    }
    return groups;
  }

  /// Where experts follow one another along K, global scales are among the steps' factors, and so
  /// are rounded. Otherwise the product takes this.
  TILEPIPE_DEVICE float last_factor(int row) const {
    return has_one_expert() ? global_scale(block_.expert_in(work_, work_.weight), row) : 1;
  }

 private:
  TILEPIPE_DEVICE bool has_one_expert() const {
    return block_.stacking(work_) != Stacking::kInputs;
  }
  TILEPIPE_DEVICE float global_scale(int expert, int row) const {
    return __ldca(reinterpret_cast<const float*>(secondary_of(expert, row)));
  }

  static TILEPIPE_DEVICE const FourBitWeight& weight_of(const Block& block, const Task& work,
                                                        int warp) {
    const FourBitOperands& all = block.four_bits();
    if (block.schedule().stages[work.stage].panels != Panels::kGateAndUp || warp >= 4)
      return all.weights[block.parameters.stages[work.stage].maps];
    return block.stacking(work) == Stacking::kOutputs ? all.expert_gate : all.gate;
  }

  TILEPIPE_DEVICE const std::uint8_t* scales_of(int expert, int row) const {
    return scales_[row] + expert * weight_.scales.expert_bytes;
  }
  TILEPIPE_DEVICE const std::uint8_t* secondary_of(int expert, int row) const {
    return secondary_[row] + expert * weight_.secondary.expert_bytes;
  }

  const Block& block_;
  const Task& work_;
  const FourBitWeight& weight_;
  const std::uint8_t* scales_[2];
  const std::uint8_t* secondary_[2];
  int last_column_;
};

}  // namespace tilepipe::kernels::decode
