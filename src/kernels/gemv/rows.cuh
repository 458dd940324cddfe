// A lane's four rows of weights. A step is 16 bytes of each, and 64 for the four lanes that share
// them. The order of K within a matrix instruction is free, so no weight changes lanes.
#pragma once

#include "kernels/common/widen.cuh"
#include "kernels/gemv/tokens.cuh"
#include "kernels/ptx/mma.cuh"

namespace tilepipe::kernels::gemv {

/// By pair of rows, by octet of tokens, and then as the matrix instruction has them.
using Sums = float[2][2][4];

template <DType kDType, Codes kCodes>
class LaneRows {
 public:
  static constexpr bool kIsFp8 = are_fp8(kCodes);
  static constexpr int kLanePieces = kIsFp8 ? 2 : 4;
  static constexpr int kLaneValues = kLanePieces * kPieceValues;

  static constexpr std::uint32_t kMiddle = four_bit::kMiddleCode;

  struct Step {
    ptx::Fragment codes[kGemvLaneRows];
    /// For FP8, only `first`, which has whole scales.
    GroupFetcher::Loaded groups{.first = {},
                                .second = {{kMiddle, kMiddle}, {kMiddle, kMiddle}},
                                .lower = {},
                                .factors = {1, 1}};
  };

  TILEPIPE_DEVICE LaneRows(const Parameters& parameters, int expert, int column)
      : groups_(parameters.groups),
        secondary_(groups_.secondary.data + expert * groups_.secondary.expert_bytes) {
#pragma unroll
    for (int i = 0; i < kGemvLaneRows; ++i) {
      const Row& row = parameters.rows[i];
      codes_[i] =
          ptx::pinned(row.codes + expert * row.expert_bytes + column * parameters.row_bytes);
      const int stored = stored_row(parameters, i, column);
      scales_[i] = ptx::pinned(groups_.scales.data + expert * groups_.scales.expert_bytes +
                               stored * groups_.scales.row_bytes);
      secondary_rows_[i] = stored * groups_.secondary.row_bytes;
    }
  }

  /// Columns past the weight's end meet zeros, so its last ones serve for them.
  TILEPIPE_DEVICE void load(int number, Step& step) const {
    const unsigned column = min((4 * number + static_cast<int>(threadIdx.x % 4)) * kLaneValues,
                                groups_.last_column + 1 - kLaneValues);
    const unsigned group = column >> groups_.group_shift;
    const auto scale = [&](int row, int next) {
      return scales_[row] + (group + next) * groups_.scales.group_bytes;
    };
    using Scale =
        std::conditional_t<kIsFp8, std::uint32_t,
                           std::conditional_t<kCodes == Codes::kE2M1, std::uint8_t, std::uint16_t>>;
#pragma unroll
    for (int i = 0; i < kGemvLaneRows; ++i) {
      ptx::load_once(codes_[i] + column / (kLaneValues / kPieceBytes), step.codes[i]);
      step.groups.first[i / 2][i % 2] = __ldca(reinterpret_cast<const Scale*>(scale(i, 0)));
    }
    if (groups_.secondary.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kGemvLaneRows; ++i) {
      step.groups.second[i / 2][i % 2] =
          __ldca(kCodes == Codes::kE2M1
                     ? scale(i, 1)
                     : secondary_ + (secondary_rows_[i] + group * groups_.secondary.group_bytes));
    }
  }

  /// `tokens` is from TokenChunks::address().
  template <int kOctets>
  TILEPIPE_DEVICE void add(const Step& step, std::uint32_t tokens, Sums& sums) const {
    if constexpr (kIsFp8) {
      Sums product = {};
      multiply<kOctets>(tokens, product, [&](int row, int pair) {
        return widen_fp8<kDType, Fp8Format::kE4M3>(step.codes[row][pair / 2], pair % 2 != 0);
      });
#pragma unroll
      for (int i = 0; i < 8 * kOctets; ++i) {
        sums[i / 4 % 2][i / 8][i % 4] += __uint_as_float(step.groups.first[i / 4 % 2][i % 4 / 2]) *
                                         product[i / 4 % 2][i / 8][i % 4];
      }
    } else {
      if constexpr (kFoldsGain) {
        if (add_with_folded_gain<kOctets>(step, tokens, sums)) return;
      }
      const GroupWords words = GroupFetcher(groups_).decode<kDType, kCodes>(step.groups);
      multiply<kOctets>(tokens, sums, [&](int row, int pair) {
        return widen_pair<kDType, kCodes>(step.codes[row][pair / 4] >> pair % 4 * 4,
                                          words.of[row / 2][row % 2], pair / 8);
      });
    }
  }

  /// What the steps leave to the sum.
  static TILEPIPE_DEVICE float global_scale(const Parameters& parameters, int expert, int column,
                                            int row) {
    const GroupArray& factors = parameters.groups.secondary;
    if (kCodes != Codes::kE2M1 || factors.data == nullptr) return 1;
    const std::uint8_t* own = factors.data + expert * factors.expert_bytes +
                              stored_row(parameters, row, column) * factors.row_bytes;
    return (kFoldsGain ? 0x1p8F : 1) * __ldca(reinterpret_cast<const float*>(own));
  }

 private:
  static TILEPIPE_DEVICE int stored_row(const Parameters& parameters, int row, int column) {
    return (parameters.rows[row].scale_row + column * parameters.scale_row_step) >>
           parameters.scale_row_shift;
  }

  static constexpr bool kFoldsGain = kDType == DType::kBFloat16 && kCodes == Codes::kE2M1;

  /// As widen_pair(), but with its 2^126 on the scale, of which NVFP4 leaves 2^8 to the sum. False
  /// if a scale of MXFP4 is too large for that.
  template <int kOctets>
  TILEPIPE_DEVICE bool add_with_folded_gain(const Step& step, std::uint32_t tokens,
                                            Sums& sums) const {
    const auto& bytes = step.groups.first;
    GroupWords words;
    if (groups_.scale_type == ScaleType::kE4M3) {
      GroupFetcher::Loaded loaded = step.groups;
      loaded.factors[0] = loaded.factors[1] = 0x1p118F;
      words = GroupFetcher(groups_).decode<kDType, kCodes>(loaded);
    } else {
      if (__any_sync(~0U, max(max(bytes[0][0], bytes[0][1]), max(bytes[1][0], bytes[1][1])) > 128))
        return false;
#pragma unroll
      for (int i = 0; i < 4; ++i) words.of[i / 2][i % 2] = (bytes[i / 2][i % 2] + 126) * 0x00800080;
    }
    multiply<kOctets>(tokens, sums, [&](int row, int pair) {
      const std::uint32_t codes = step.codes[row][pair / 4] >> pair % 4 / 2 * 8;
      const std::uint32_t tiny =
          (pair % 2 == 0 ? (codes & 0x000F000F) * 0x1040 : (codes & 0x00F000F0) * 0x104) &
          0x81C081C0;
      const auto& scales = reinterpret_cast<const __nv_bfloat162&>(words.of[row / 2][row % 2]);
      const __nv_bfloat162 values =
          __hmul2_rn(reinterpret_cast<const __nv_bfloat162&>(tiny),
                     __bfloat162bfloat162(pair < 8 ? scales.x : scales.y));
      return reinterpret_cast<const std::uint32_t&>(values);
    });
    return true;
  }

  /// `widen` gives each pair of a row's values.
  template <int kOctets>
  static TILEPIPE_DEVICE void multiply(std::uint32_t tokens, Sums& sums, auto widen) {
#pragma unroll
    for (int piece = 0; piece < kLanePieces; ++piece) {
      ptx::Fragment columns[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        ptx::Fragment values;
        ptx::load_shared((tokens ^ piece * kPieceBytes) + 8 * octet * kChunkPieces * kPieceBytes,
                         values);
        // A word's 4-bit codes pair off four apart.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          columns[octet][i] =
              kIsFp8 ? values[i]
                     : __byte_perm(values[i / 2], values[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2 * 2;
        const int pair = 4 * piece + i / 2 * 2;
        const ptx::Fragment weights{widen(row, pair), widen(row + 1, pair), widen(row, pair + 1),
                                    widen(row + 1, pair + 1)};
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet)
          ptx::multiply_add<kDType>(sums[i % 2][octet], weights, columns[octet], i / 2);
      }
    }
  }

  const GroupScales& groups_;
  const std::uint8_t* secondary_;
  const std::uint8_t* codes_[kGemvLaneRows];
  const std::uint8_t* scales_[kGemvLaneRows];
  std::uint32_t secondary_rows_[kGemvLaneRows];
};

}  // namespace tilepipe::kernels::gemv
