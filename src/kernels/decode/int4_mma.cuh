// A step of INT4 weights with groups of 128 or more, for few tokens. Integer instructions are its
// limit, so two codes take one and a half: in the low bits of two halves they are subnormal
// numbers, which one multiply-add brings into range, less their zero point. Scales go on the
// product.
#pragma once

#include "kernels/decode/ring_reader.cuh"
#include "kernels/ptx/mma.cuh"

namespace tilepipe::kernels::decode {

inline constexpr int kWideGroupShift = 7;

template <DType kDType, int kTokens>
class Int4Steps {
  static constexpr int kOctets = kTokens / 8;
  static constexpr bool kIsHalf = kDType == DType::kFloat16;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
  /// The largest power of two, and a sixteenth of it for the code that lies four bits higher.
  static constexpr std::uint32_t kGains = kIsHalf ? 0x68007800 : 0x7D007F00;
  /// After which so many of a code's steps make one.
  static constexpr float kStepsInOne = kIsHalf ? 512 : 64;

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
    std::uint32_t own[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      own[i / 2][i % 2] = __shfl_sync(~0U, words.of[i % 2][i / 2], source, 4);
    ptx::Fragment codes[4];
#pragma unroll
    for (int box = 0; box < 4; ++box)
      ptx::load_matrices((rows + row_offset_) ^ 32 * box, codes[box], /*transpose=*/false);
    // The two groups take turns, so that neither's products wait for one another.
    float products[2][kOctets][4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int group = i % 2;
      const int box = 2 * group + i / 4;
      const int half = i / 2 % 2;
      add_words(codes[box] + 2 * half, own[group],
                (tokens + token_offset_ + box * kTokens * kBlockRowBytes) ^ 64 * half,
                products[group]);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int group = i / (kTokens / 2);
      const int octet = i / 4 % kOctets;
      sums[octet][i % 4] +=
          FixedElement<kDType>::unpack(own[group][i / 2 % 2]).x * products[group][octet][i % 4];
    }
  }

  /// Puts the tokens in their usual order.
  TILEPIPE_DEVICE void finish(const float (&sums)[kOctets][4], float* acc) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = lane_ % 4 * 2 + i % 2;
      const float low = __shfl_sync(~0U, sums[i / 4][i & 2], token, 4);
      const float high = __shfl_sync(~0U, sums[i / 4][(i & 2) + 1], token, 4);
      acc[i] = kStepsInOne * (token < 4 ? low : high);
    }
  }

 private:
  static TILEPIPE_DEVICE Pair pair_of(std::uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }

  /// Eight codes of each of two rows, with those rows' words of GroupWords.
  static TILEPIPE_DEVICE void add_words(const std::uint32_t* codes,
                                        const std::uint32_t (&groups)[2], std::uint32_t tokens,
                                        float (&products)[kOctets][4]) {
    ptx::Fragment weights[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // kUnits is twice kStepsInOne.
      const Pair biased(pair_of(groups[row]).y, pair_of(groups[row]).y);
      const Pair offset =
          __hfma2(biased, Pair(-1 / kStepsInOne, -1 / kStepsInOne), Pair(2.0F, 2.0F));
      const std::uint32_t even = codes[row] & 0x0F0F0F0F;
      const std::uint32_t odd = codes[row] & 0xF0F0F0F0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The top bit of `even`'s bytes is clear, so spreading it gives a byte of zeros.
        const Pair values =
            __hfma2(pair_of(ptx::permute(even, odd, 0x8480 + 0x101 * i)), pair_of(kGains), offset);
        weights[i / 2][i % 2 * 2 + row] = reinterpret_cast<const std::uint32_t&>(values);
      }
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      ptx::Fragment columns;
      ptx::load_shared(tokens + octet * 8 * kBlockRowBytes, columns);
#pragma unroll
      for (int slice = 0; slice < 2; ++slice)
        ptx::multiply_add<kDType>(products[octet], weights[slice], columns, slice);
    }
  }

  int lane_;
  std::uint32_t row_offset_;
  std::uint32_t token_offset_;
};

}  // namespace tilepipe::kernels::decode
