// One token's AddNorm by four warps. It serves the decode kernel and a kernel of its own.
#pragma once

#include "kernels/common/element.cuh"
#include "kernels/common/stream_operands.hpp"

namespace tilepipe::kernels {

inline constexpr int kAddNormWarps = 4;

/// Shared memory for each warp's sum of squares, for each of the two norms. The warps need a
/// barrier before its next use.
using AddNormTotals = float[2][kAddNormWarps];

/// One thread's part. A row of up to kPieces for each thread is read only once.
template <typename Element>
class AddNormRow {
 public:
  TILEPIPE_DEVICE AddNormRow(Element element, const StreamOperands& operands, int token, int thread)
      : element_(element), operands_(operands), token_(token), thread_(thread) {}

  TILEPIPE_DEVICE void run(AddNormTotals& totals, bool is_poisoned) const {
    const NormOperands& branch = operands_.branch_norm;
    const std::uint16_t* input = operands_.input.row(token_);
    std::uint16_t* out = operands_.out.row(token_);
    const float branch_scale = branch.weight != nullptr ? input_scale(totals[0]) : 1;

    Batch sums;
    Batch weights;
    float squares = 0;
    int first = 0;
#pragma unroll 1
    for (;; first += kBatchColumns) {
      sums = load(input, first);
      const Batch residual = load(operands_.residual.row(token_), first);
      const Batch branch_weights = load(branch.weight, first);
      weights = load(operands_.norm.weight, first);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        Values values = unpack(sums.pieces[i]);
        if (branch.weight != nullptr) scale(values, branch_scale, branch, branch_weights.pieces[i]);
        add_piece(element_, values.each, residual.pieces[i], is_poisoned ? poison() : 1.0F);
        sums.pieces[i] = pack_piece(element_, values.each);
        squares += squares_of(values, column_of(first, i));
      }
      store(out, first, sums);
      if (first + kBatchColumns >= operands_.columns) break;
    }
    if (operands_.norm.weight == nullptr) return;

    const float factor = inverse_rms(squares, operands_.norm.eps, totals[1]);
#pragma unroll 1
    for (;;) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        Values values = unpack(sums.pieces[i]);
        scale(values, factor, operands_.norm, weights.pieces[i]);
        sums.pieces[i] = pack_piece(element_, values.each);
      }
      store(operands_.normed.row(token_), first, sums);
      first -= kBatchColumns;
      if (first < 0) return;
      sums = load(out != nullptr ? out : input, first);
      weights = load(operands_.norm.weight, first);
    }
  }

 private:
  static constexpr int kPieces = 4;
  static constexpr int kBatchColumns = kPieces * kAddNormWarps * 32 * kPieceValues;

  struct Batch {
    uint4 pieces[kPieces];
  };
  struct Values {
    float each[kPieceValues];
  };

  TILEPIPE_DEVICE int column_of(int first, int piece) const {
    return first + (piece * kAddNormWarps * 32 + thread_) * kPieceValues;
  }

  /// Zeros past the row's end, and for a null row.
  TILEPIPE_DEVICE Batch load(const std::uint16_t* row, int first) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = column_of(first, i);
      batch.pieces[i] =
          ptx::load_or_zero(row + column, row != nullptr && column < operands_.columns);
    }
    return batch;
  }

  TILEPIPE_DEVICE void store(std::uint16_t* row, int first, const Batch& batch) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = column_of(first, i);
      if (row != nullptr && column < operands_.columns)
        __stcg(reinterpret_cast<uint4*>(row + column), batch.pieces[i]);
    }
  }

  TILEPIPE_DEVICE Values unpack(const uint4& piece) const {
    Values values{};
    add_piece(element_, values.each, piece);
    return values;
  }

  TILEPIPE_DEVICE void scale(Values& values, float factor, const NormOperands& norm,
                             const uint4& weight_piece) const {
    const Values weights = unpack(weight_piece);
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i)
      values.each[i] = values.each[i] * factor * (weights.each[i] + norm.offset);
  }

  /// A row's last piece may end in anything.
  TILEPIPE_DEVICE float squares_of(const Values& values, int column) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) {
      if (column + i < operands_.columns) squares += values.each[i] * values.each[i];
    }
    return squares;
  }

  TILEPIPE_DEVICE float input_scale(float* totals) const {
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first < operands_.columns; first += kBatchColumns) {
      const Batch batch = load(operands_.input.row(token_), first);
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        squares += squares_of(unpack(batch.pieces[i]), column_of(first, i));
    }
    return inverse_rms(squares, operands_.branch_norm.eps, totals);
  }

  TILEPIPE_DEVICE float inverse_rms(float squares, float eps, float* totals) const {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      squares += __shfl_xor_sync(~0U, squares, distance);
    totals[thread_ / 32] = squares;
    ptx::sync_warps<kAddNormWarps>();
    const float total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    return rsqrtf(__fdividef(total, static_cast<float>(operands_.columns)) + eps);
  }

  Element element_;
  const StreamOperands& operands_;
  int token_;
  int thread_;
};

}  // namespace tilepipe::kernels
