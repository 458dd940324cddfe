// The pass over a few rows of x by eight warps: RMSNorm, quantisation, or both. It serves the chain
// kernels and a kernel of its own.
#pragma once

#include "core/fp8.hpp"
#include "kernels/common/element.cuh"
#include "plan/norm_schedule.hpp"

namespace tilepipe::kernels {

/// One thread's part of one row. A row of up to kPieces for each of its threads is read only once.
template <typename Element, bool kQuantizes, int kPieces = 8>
class RowPass {
 public:
  /// The warps share the 1 << row_shift rows from `first_row` on.
  TILEPIPE_DEVICE RowPass(Element element, const RowNorm& norm, int first_row, int row_shift,
                          int warp, int lane)
      : norm_(norm),
        element_(element),
        warps_(max(kRowPassWarps >> row_shift, 1)),
        warp_(warp),
        row_(first_row + (warp << row_shift) / kRowPassWarps),
        end_row_(row_ + max((1 << row_shift) / kRowPassWarps, 1)),
        own_piece_((warp & (warps_ - 1)) * 32 + lane) {}

  /// `totals` is shared memory for a float of each warp. The warps need a barrier before its next
  /// use.
  TILEPIPE_DEVICE void run(float* totals) {
#pragma unroll 1
    for (; row_ < end_row_; ++row_) {
      columns_ = row_ < norm_.source.rows ? static_cast<int>(norm_.source.columns) : 0;
      if (row_ + 1 < smaller(norm_.source.rows, end_row_)) prefetch_next_row();
      run_row(totals);
    }
  }

 private:
  TILEPIPE_DEVICE void prefetch_next_row() const {
    constexpr int kLineColumns = 128 / kElementBytes;
    const auto* row =
        static_cast<const std::uint16_t*>(norm_.source.data) + (row_ + 1) * norm_.source.row_stride;
#pragma unroll 1
    for (int first = 0; first < columns_; first += 32 * kLineColumns) {
      ptx::prefetch_line(row + smaller(first + own_piece_ * kLineColumns, columns_ - 1));
    }
  }

  TILEPIPE_DEVICE void run_row(float* totals) {
    const int batch_pieces = kPieces * warps_ * 32;
    const int pieces = ceil_div(columns_, kPieceValues);
    if (!has_norm()) {
#pragma unroll 1
      for (int first = 0; first < pieces; first += batch_pieces) {
        load</*kWeights=*/false>(first);
        store</*kWeights=*/false>(first, 1);
      }
      return;
    }
    float squares = 0;
    int first = 0;
#pragma unroll 1
    for (;; first += batch_pieces) {
      load</*kWeights=*/true>(first);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int left = columns_ - piece_at(first, i) * kPieceValues;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const float2 values = element_.unpack(word(values_[i], pair));
          if (2 * pair < left) squares += values.x * values.x;
          if (2 * pair + 1 < left) squares += values.y * values.y;
        }
      }
      if (first + batch_pieces >= pieces) break;
    }
    const float scale =
        rsqrtf(add_up(squares, totals) / static_cast<float>(norm_.source.columns) + norm_.eps);
#pragma unroll 1
    for (;;) {
      store</*kWeights=*/true>(first, scale);
      first -= batch_pieces;
      if (first < 0) return;
      load</*kWeights=*/true>(first);
    }
  }

  static TILEPIPE_DEVICE std::uint32_t word(const uint4& piece, int index) {
    return index == 0 ? piece.x : index == 1 ? piece.y : index == 2 ? piece.z : piece.w;
  }

  TILEPIPE_DEVICE bool has_norm() const {
    return !kQuantizes || norm_.weight != nullptr;
  }

  TILEPIPE_DEVICE int piece_at(int first, int index) const {
    return first + index * warps_ * 32 + own_piece_;
  }

  /// Pieces past the row's end repeat the tensor's first, which spares every load a branch.
  template <bool kWeights>
  TILEPIPE_DEVICE void load(int first) {
    const std::int64_t row_start = row_ * (norm_.source.row_stride / kPieceValues);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int piece = piece_at(first, i);
      const bool exists = piece * kPieceValues < columns_;
      values_[i] =
          __ldcg(static_cast<const uint4*>(norm_.source.data) + (exists ? row_start + piece : 0));
      if constexpr (kWeights)
        weights_[i] = __ldcg(static_cast<const uint4*>(norm_.weight) + (exists ? piece : 0));
    }
  }

  TILEPIPE_DEVICE float add_up(float own, float* totals) const {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) own += __shfl_xor_sync(~0U, own, distance);
    if (warps_ == 1) return own;
    totals[warp_] = own;
    ptx::sync_warps<kRowPassWarps>();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kRowPassWarps; ++warp)
      total += (warp ^ warp_) < warps_ ? totals[warp] : 0.0F;
    return total;
  }

  template <bool kWeights>
  TILEPIPE_DEVICE void store(int first, float scale) const {
    uint4* target =
        static_cast<uint4*>(norm_.target.data) + row_ * (norm_.target.row_stride / kPieceValues);
    if (!kQuantizes) target = ptx::pinned(target);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int piece = piece_at(first, i);
      // Short rows are common with few tokens, and then each instruction delays the whole call.
      if (kQuantizes && i % 2 == 0 && !__any_sync(~0U, piece * kPieceValues < columns_)) break;
      float2 pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        pairs[pair] = element_.unpack(word(values_[i], pair));
        if constexpr (kWeights) {
          const float2 weights = element_.unpack(word(weights_[i], pair));
          pairs[pair] = {pairs[pair].x * scale * (weights.x + norm_.offset),
                         pairs[pair].y * scale * (weights.y + norm_.offset)};
        }
      }
      if constexpr (kQuantizes) {
        store_quantized(piece, pairs);
      } else if (piece * kPieceValues < columns_) {
        const auto packed = [&](int pair) { return element_.pack(pairs[pair].x, pairs[pair].y); };
        __stcg(target + piece, {packed(0), packed(1), packed(2), packed(3)});
      }
    }
    __syncwarp();
  }

  /// The pieces of half a warp share a scale.
  TILEPIPE_DEVICE void store_quantized(int piece, const float2 (&pairs)[4]) const {
    constexpr int kScalePieces = kTokenScaleValues / kPieceValues;
    const int left = columns_ - piece * kPieceValues;
    float peak = 0;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if (2 * pair < left) peak = fmaxf(peak, fabsf(pairs[pair].x));
      if (2 * pair + 1 < left) peak = fmaxf(peak, fabsf(pairs[pair].y));
    }
#pragma unroll
    for (int distance = kScalePieces / 2; distance > 0; distance /= 2)
      peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, distance));
    const float scale = fp8::token_scale(peak);
    const float inverse = reciprocal_of_scale(scale);
    const auto packed = [&](int pair) -> std::uint32_t {
      return pack_e4m3(pairs[pair].x * inverse, pairs[pair].y * inverse);
    };
    const uint2 bytes{packed(0) | packed(1) << 16, packed(2) | packed(3) << 16};
    if (left > 0) {
      __stcg(static_cast<uint2*>(norm_.target.data) +
                 row_ * (norm_.target.row_stride / kPieceValues) + piece,
             bytes);
    }
    if (left > 0 && piece % kScalePieces == 0)
      __stcg(norm_.scales.data + piece / kScalePieces * norm_.scales.stride + row_, scale);
  }

  const RowNorm& norm_;
  Element element_;
  int warps_;  ///< Of one row.
  int warp_;
  int row_;
  int end_row_;
  int columns_ = 0;
  int own_piece_;
  uint4 values_[kPieces];
  uint4 weights_[kPieces];
};

}  // namespace tilepipe::kernels
