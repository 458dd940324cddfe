// A thread's share of the copies that fill the ring.
//
// An operand lies in a slot as it does in global memory, row after row, but with each row's pieces
// permuted so that any eight rows' same piece lie in different banks. Threads take consecutive
// pieces, in rounds of kThreads.
#pragma once

#include "kernels/portable/tile.cuh"

namespace tilepipe::kernels::portable {

inline constexpr int kRoundBytes = kThreads * kPieceBytes;
inline constexpr int kWeightRounds = kWide.weight_bytes() / kRoundBytes;
inline constexpr int kTokenRounds = kWide.tokens * kBlockRowBytes / kRoundBytes;

/// Where a piece lies among rows of `row_pieces`, which is a multiple of 8.
TILEPIPE_DEVICE std::uint32_t swizzled(int row, int piece, int row_pieces) {
  return (row * row_pieces + (piece ^ row % 8)) * kPieceBytes;
}

/// Rows past the tile's edge reach only accumulators that are never stored, so they may hold
/// anything. The widest shape fills them from the tile's first row, which is cheaper than a test
/// for each copy.
class Loader {
 public:
  /// Starts at K block `k`, and fills all slots but one. Only here may K end inside a slot.
  TILEPIPE_DEVICE Loader(const Block& block, const Tile& tile, const Pass& pass, int k, int steps) {
    const Shape shape = pass.shape;
    const Place token = place_of(ptx::thread_number(), kBlockK);
    const bool transposed = tile.product().transposed;
    const Place weight = place_of(ptx::thread_number(), transposed ? shape.width : kBlockK);
    token_target_ = block.buffer_address() + shape.weight_bytes() + token.offset;
    weight_start_ = block.buffer_address() + ptx::thread_number() * kPieceBytes;
    weight_swizzle_ = weight.offset ^ ptx::thread_number() * kPieceBytes;
    const std::uint64_t policy = tile.weight_policy();
    k *= kBlockK;
    find_tokens(tile, pass, token, k - kBlockK);
    const int piece_values = find_weights(tile, pass, weight, k - kBlockK);

    int k_left = tile.product().inputs - k;
#pragma unroll 1
    for (int slot = 0; slot + 1 < shape.slots; ++slot, k_left -= kBlockK) {
      if (slot == steps) rounds_ = 0;
      const int start = slot * shape.slot_bytes();
      const int token_values = max(0, min(k_left - token.value, kPieceValues));
#pragma unroll
      for (int round = 0; round < kWeightRounds; ++round) {
        if (round == kWeightRounds / 2 && shape.width < kWide.width) break;
        const int weight_values = !transposed                     ? token_values
                                  : weight.row_in(round) < k_left ? piece_values
                                                                  : 0;
        weights_[round] += weight_step_;
        ptx::copy_part_if(has_weights(round), weight_target(start, round), weights_[round],
                          weight_values * kElementBytes, policy);
      }
#pragma unroll
      for (int round = 0; round < kTokenRounds; ++round) {
        if (round == 1 && shape.tokens == kFewTokens.tokens) break;
        tokens_[round] += kBlockK;
        ptx::copy_part_if(has_tokens(round), token_target(start, round), tokens_[round],
                          token_values * kElementBytes);
      }
      ptx::close_copy_group();
    }
  }

  /// One of kParts of the next K block's copies, into the slot `start` bytes into the ring.
  template <Shape kShape, bool kTransposed, int kParts>
  TILEPIPE_DEVICE void copy_part(int part, std::uint32_t start, bool block_exists,
                                 std::uint64_t policy) {
    constexpr bool kCopiesAll = kShape.width == kWide.width;
    if (!block_exists) rounds_ = 0;
    constexpr int kForWeights = kShape.weight_bytes() / kRoundBytes;
    constexpr int kForBoth = ceil_div(kShape.slot_bytes(), kRoundBytes);
#pragma unroll
    for (int round = 0; round < kForWeights; ++round) {
      if (round * kParts / kForBoth != part) continue;
      weights_[round] += kTransposed ? weight_step_ : kBlockK;
      ptx::copy_if(kCopiesAll ? block_exists : has_weights(round), weight_target(start, round),
                   weights_[round], policy);
    }
#pragma unroll
    for (int round = 0; round < kForBoth - kForWeights; ++round) {
      if ((kForWeights + round) * kParts / kForBoth != part) continue;
      tokens_[round] += kBlockK;
      ptx::copy_if(kCopiesAll ? block_exists : has_tokens(round), token_target(start, round),
                   tokens_[round]);
    }
  }

 private:
  /// The thread's piece in the first round.
  struct Place {
    int row;
    int value;
    int round_rows;
    std::uint32_t offset;

    TILEPIPE_DEVICE int row_in(int round) const { return row + round * round_rows; }
  };

  static TILEPIPE_DEVICE Place place_of(int thread, int row_values) {
    const int row_pieces = row_values / kPieceValues;
    const int shift = __ffs(row_pieces) - 1;
    const int piece = thread & (row_pieces - 1);
    return {thread >> shift, piece * kPieceValues, kThreads >> shift,
            swizzled(thread >> shift, piece, row_pieces)};
  }

  /// The swizzle comes after the sum. If the target of a copy with a policy is a sum with a uniform
  /// part, ptxas 13.0 emits an illegal instruction.
  TILEPIPE_DEVICE std::uint32_t weight_target(std::uint32_t start, int round) const {
    return ((weight_start_ + start) ^ weight_swizzle_) + round * kRoundBytes;
  }
  TILEPIPE_DEVICE std::uint32_t token_target(std::uint32_t start, int round) const {
    return token_target_ + start + round * kRoundBytes;
  }
  TILEPIPE_DEVICE std::uint32_t has_weights(int round) const {
    return rounds_ & 1U << round;
  }
  TILEPIPE_DEVICE std::uint32_t has_tokens(int round) const {
    return rounds_ & 1U << (kWeightRounds + round);
  }

  /// An expert's first layer gathers its tokens from their rows of x.
  TILEPIPE_DEVICE void find_tokens(const Tile& tile, const Pass& pass, const Place& place, int k) {
    const Parameters& parameters = tile.parameters;
    const bool gathers = parameters.operation == OperationKind::kExperts &&
                         parameters.schedule.first_layer + tile.work.stage == 0;
    const Strided& input = tile.product().input;
    const int rows = smaller(tile.work.rows - pass.row, pass.shape.tokens);
#pragma unroll
    for (int round = 0; round < kTokenRounds; ++round) {
      const bool exists = place.row_in(round) < rows;
      int row = tile.first_row() + pass.row + (exists ? place.row_in(round) : 0);
      if (gathers) row = __ldcg(parameters.experts.schedule.routing.token_of_row + row);
      tokens_[round] = input.data + row * input.stride + (k + place.value);
      rounds_ |= std::uint32_t{exists} << (kWeightRounds + round);
    }
  }

  /// Returns how many values of the thread's pieces exist, if the weights are transposed.
  TILEPIPE_DEVICE int find_weights(const Tile& tile, const Pass& pass, const Place& place, int k) {
    const bool transposed = tile.product().transposed;
    const int pass_columns = tile.columns_in(pass.shape.width);
    int columns_left = 0;
#pragma unroll
    for (int round = 0; round < kWeightRounds; ++round) {
      if (round == kWeightRounds / 2 && pass.shape.width < kWide.width) break;
      const int weight_row = transposed ? place.value : place.row_in(round);
      const int column = pass.column + (weight_row & (pass_columns - 1));
      const Strided matrix = tile.weights(tile.is_gated() && weight_row < pass_columns);
      columns_left = tile.columns() - column;
      weights_[round] = tile.weight_at(matrix, columns_left > 0 ? column : 0,
                                       k + (transposed ? place.row_in(round) : place.value));
      weight_step_ = kBlockK * (transposed ? matrix.stride : 1);
      rounds_ |= std::uint32_t{columns_left > 0} << round;
    }
    return max(0, min(columns_left, kPieceValues));
  }

  /// These move on just before each copy: just after it, they would wait until it has read them.
  const std::uint16_t* weights_[kWeightRounds] = {};
  const std::uint16_t* tokens_[kTokenRounds];
  std::int64_t weight_step_;
  std::uint32_t weight_start_;
  std::uint32_t weight_swizzle_;
  std::uint32_t token_target_;
  std::uint32_t rounds_ = 0;  ///< A bit for each in which the thread copies: weights, then tokens.
};

}  // namespace tilepipe::kernels::portable
