// A step of INT4 weights with groups of 128 or more, for few tokens. Issuing instructions is its
// limit, so a code takes two: it becomes kBase plus itself, and the tensor cores do the rest. They
// also add up the tokens, which takes off that offset and the zero point. Scales go on the product.
#pragma once

#include "kernels/decode/ring_reader.cuh"
#include "kernels/ptx/mma.cuh"

namespace tilepipe::kernels::decode {

inline constexpr int kWideGroupShift = 7;

template <DType kDType, int kTokens>
class Int4Steps {
  static constexpr int kOctets = kTokens / 8;
  /// In FP16 a code goes into the second nibble, on 64. On 1024 the sums would cancel too many
  /// bits.
  static constexpr bool kIsHalf = kDType == DType::kFloat16;
  static constexpr int kCodeShift = kIsHalf ? 4 : 0;
  static constexpr std::uint32_t kBase = kUnits<kDType> - (kCodeShift << 10);
  static constexpr float kBelowUnits = kIsHalf ? 1024 - 64 : 0;

 public:
  /// Of eight tokens, the product's columns are 0, 4, 1, 5 and so on. No two lanes then meet in a
  /// bank.
  TILEPIPE_DEVICE explicit Int4Steps(int lane)
      : lane_(lane), row_offset_(lane % 16 * kBlockRowBytes + (lane / 16 ^ lane % 8) * 16) {
    const int token = lane / 8 + lane / 4 % 2 * 4;
    token_offset_ = token * kBlockRowBytes + (lane % 4 ^ token) * 16;
  }

  /// Adds the product of the warp's rows and the tokens at these addresses. Lane `source` of a row
  /// has the words of its two groups.
  TILEPIPE_DEVICE void add(std::uint32_t rows, std::uint32_t tokens, const GroupWords& words,
                           int source, float (&sums)[kOctets][4]) const {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      float products[kOctets][4] = {};
      float totals[kOctets][4] = {};
#pragma unroll
      for (int box = 2 * group; box < 2 * group + 2; ++box) {
        add_box((rows + row_offset_) ^ 32 * box,
                tokens + token_offset_ + box * kTokens * kBlockRowBytes, products, totals);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        auto [scale, offset] =
            FixedElement<kDType>::unpack(__shfl_sync(~0U, words.of[row][group], source, 4));
        if constexpr (kIsHalf) offset -= kBelowUnits;
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) {
          const int place = 2 * row + i % 2;
          sums[i / 2][place] += scale * (products[i / 2][place] - offset * totals[i / 2][place]);
        }
      }
    }
  }

  /// Puts the tokens in their usual order.
  TILEPIPE_DEVICE void finish(const float (&sums)[kOctets][4], float* acc) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = lane_ % 4 * 2 + i % 2;
      const float low = __shfl_sync(~0U, sums[i / 4][i & 2], token, 4);
      const float high = __shfl_sync(~0U, sums[i / 4][(i & 2) + 1], token, 4);
      acc[i] = token < 4 ? low : high;
    }
  }

 private:
  /// A word's codes pair off four apart, so a lane's eight values of a token are paired likewise.
  static TILEPIPE_DEVICE void add_box(std::uint32_t rows, std::uint32_t tokens,
                                      float (&products)[kOctets][4], float (&totals)[kOctets][4]) {
    constexpr std::uint32_t kOnes = kDType == DType::kBFloat16 ? 0x3F803F80 : 0x3C003C00;
    const ptx::Fragment ones{kOnes, kOnes, kOnes, kOnes};
    ptx::Fragment codes;
    ptx::load_matrices(rows, codes, /*transpose=*/false);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::Fragment weights[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t word = codes[2 * half + i % 2];
        const int shift = 4 * (i / 2) - kCodeShift;
        weights[i / 4][i % 4] = ptx::mask_and_set(shift < 0 ? word << kCodeShift : word >> shift,
                                                  0x000F000F << kCodeShift, kBase * 0x10001);
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        ptx::Fragment values;
        ptx::load_shared((tokens ^ 64 * half) + octet * 8 * kBlockRowBytes, values);
        ptx::Fragment columns;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          columns[i] = __byte_perm(values[i / 2], values[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
#pragma unroll
        for (int slice = 0; slice < 2; ++slice) {
          ptx::multiply_add<kDType>(products[octet], weights[slice], columns, slice);
          ptx::multiply_add<kDType>(totals[octet], ones, values, slice);
        }
      }
    }
  }

  int lane_;
  std::uint32_t row_offset_;
  std::uint32_t token_offset_;
};

}  // namespace tilepipe::kernels::decode
