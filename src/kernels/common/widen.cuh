// Turns 4-bit and MXFP8 codes into 16-bit values in registers, with their scales on.
#pragma once

#include "kernels/common/group_fetcher.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels {

/// The lower or upper two FP8 values of a word as two of kDType.
template <DType kDType, Fp8Format kFormat>
TILEPIPE_DEVICE std::uint32_t widen_fp8(std::uint32_t word, bool upper = false) {
  const std::uint32_t halves = expand_to_halves<kFormat>(word, upper);
  if constexpr (kDType == DType::kFloat16) return halves;
  // They have four significant bits at most, so cutting them off loses nothing.
  const float2 values = FixedElement<DType::kFloat16>::unpack(halves);
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

TILEPIPE_HOST_DEVICE constexpr bool are_fp8(Codes codes) {
  return codes == Codes::kE4M3 || codes == Codes::kE5M2;
}

/// Two values of a slice, given its word of GroupWords. FP8 codes are the two lowest bytes, and
/// 4-bit ones start each half. MXFP8's scales pass FP16's range, so there they are left out.
template <DType kDType, Codes kCodes>
TILEPIPE_DEVICE std::uint32_t widen_pair(std::uint32_t codes, std::uint32_t word, int slice) {
  constexpr bool kIsBf16 = kDType == DType::kBFloat16;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;
  const auto pair = [](std::uint32_t bits) { return reinterpret_cast<const Pair&>(bits); };
  const Pair low(pair(word).x, pair(word).x);
  const Pair high(pair(word).y, pair(word).y);
  const std::uint32_t nibbles = codes & 0x000F000F;
  Pair values;
  if constexpr (are_fp8(kCodes)) {
    values = pair(widen_fp8 < kDType,
                  kCodes == Codes::kE4M3 ? Fp8Format::kE4M3 : Fp8Format::kE5M2 > (codes));
    if constexpr (kIsBf16) values = __hmul2_rn(values, pair(word));
  } else if constexpr (kCodes == Codes::kInteger) {
    const std::uint32_t biased = ptx::mask_and_set(codes, 0x000F000F, kUnits<kDType> * 0x10001);
    values = __hmul2_rn(__hsub2_rn(pair(biased), high), low);
  } else {
    // With its exponent in the lowest bits of theirs, a code is its number times their least normal
    // one. In BF16, one product moves both the sign and the rest.
    const std::uint32_t tiny = kIsBf16 ? nibbles * 0x1040 & 0x81C081C0
                                       : (codes << 12 & 0x80008000) | (codes << 9 & 0x0E000E00);
    values = __hmul2_rn(__hmul2_rn(pair(tiny), pair(kIsBf16 ? 0x7E807E80 : 0x74007400)),
                        slice % 2 == 0 ? low : high);
  }
  return reinterpret_cast<const std::uint32_t&>(values);
}

/// Two slices of a thread's two rows, on their way to wgmma, which takes them from registers. The
/// tensor cores work on one such group while the next is widened.
template <DType kDType, Codes kCodes>
class HeldGroup {
 public:
  /// Loads group `number` of the swizzled rows whose first 16 bytes lie at these addresses. Their
  /// lane `source` has its scales.
  TILEPIPE_DEVICE HeldGroup(const std::uint32_t (&rows)[2], int number, const GroupWords& words,
                            int source, int lane)
      : number_(number), lane_(lane) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      words_[row] = __shfl_sync(~0U, words.of[row][number % 2], source, 4);
      if constexpr (are_fp8(kCodes)) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          codes_[row][i] = ptx::load_shared(
              ((rows[row] + lane % 4 * 2) ^ 16 * (2 * number + i / 2)) + i % 2 * 8);
        }
      } else {
        ptx::load_shared(rows[row] ^ 16 * number, codes_[row]);
      }
    }
  }

  /// Starts its product with the box of tokens that it lies in. It first waits for all groups but
  /// the last kPending, which bounds the registers in flight.
  template <int kWidth, int kPending>
  TILEPIPE_DEVICE void start(float* acc, std::uint32_t box_place, bool keep = true) const {
    ptx::wgmma_wait<kPending>();
    std::uint32_t slices[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      std::uint32_t codes = codes_[i % 2][i / 2];
      if (!are_fp8(kCodes)) codes = __byte_perm(codes, 0, 0x4440 + lane_ % 4) * 0x1001;
      slices[i / 4][i % 4] = widen_pair<kDType, kCodes>(codes, words_[i % 2], i / 4);
    }
#pragma unroll
    for (auto& slice : slices) ptx::pin_held(slice);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::wgmma_held<kDType, kWidth>(
          acc, slices[i], ptx::operand_descriptor(box_place + 2 * (number_ % 2 * 2 + i)),
          keep || i > 0);
    }
    ptx::wgmma_commit();
  }

  TILEPIPE_DEVICE std::uint32_t word(int row) const {
    return words_[row];
  }

 private:
  int number_;
  int lane_;
  std::uint32_t codes_[2][4];
  std::uint32_t words_[2];
};

}  // namespace tilepipe::kernels
