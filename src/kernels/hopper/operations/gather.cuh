// Loads an expert's tokens straight from their rows of x. Hopper's TMA cannot gather, and a sorted
// copy would move top_k times x through DRAM twice.
#pragma once

#include "kernels/hopper/ring.cuh"

namespace tilepipe::kernels::hopper {

/// Eight lanes take one row of a K block, 16 bytes each, and place it as TMA's swizzle would. One
/// warp cannot issue a tile's loads as fast as they are multiplied, so each loader takes half.
template <Loader kSide>
class Gatherer {
 public:
  /// It does nothing unless `is_due`. Only quantised tokens have `scales`.
  TILEPIPE_DEVICE Gatherer(const Tile& tile, bool is_due, const ConstMatrix& x,
                           const int* token_of_row, const TokenScales* scales)
      : block_(tile.block),
        x_(x),
        scales_(scales),
        rows_(tile.work.has_tile && is_due ? tile.work.rows - kFirstRow : 0) {
    if (rows_ <= 0) return;
    const auto pieces_per_row = static_cast<std::uint32_t>(x.row_stride / piece_columns());
    const int* tokens = token_of_row + tile.work.first_row + kFirstRow;
    __syncwarp();  // The previous task's starts have been read.
#pragma unroll
    for (int first = 0; first < kWarpgroupRows; first += 32) {
      const int row = first + block_.lane;
      const int token = row < rows_ ? __ldcg(tokens + row) : 0;
      starts()[row] = row < rows_ ? token * pieces_per_row : ptx::kNoPiece;
      if (block_.config.quantizes_activations)
        own_scales_[first / 32] = token * scales->token_stride;
    }
    __syncwarp();
  }

  TILEPIPE_DEVICE void operator()(std::uint32_t slot, ptx::Barrier& filled, int k,
                                  int blocks) const {
    if (rows_ <= 0) return;
    std::uint32_t target = slot + kFirstRow * kBlockRowBytes;
#pragma unroll 1
    for (const int end = k + blocks; k < end;
         ++k, target += block_.parameters.stages[0].block_bytes) {
      const int boxes = block_.config.token_row_bytes / kBlockRowBytes;
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) {
        load_box(target + box * block_.schedule().token_box_rows * kBlockRowBytes, k * boxes + box);
      }
      if (block_.config.quantizes_activations) load_scales(target, k);
    }
    ptx::hold_for_pieces(filled);
    __syncwarp();
  }

 private:
  static constexpr int kFirstRow = kSide == kInputSide ? 0 : kWarpgroupRows;

  TILEPIPE_DEVICE int piece_columns() const {
    return block_.config.quantizes_activations ? 16 : 16 / kElementBytes;
  }
  TILEPIPE_DEVICE std::uint32_t* starts() const {
    return block_.shared.row_starts + kFirstRow;
  }
  TILEPIPE_DEVICE const uint4* x() const {
    return static_cast<const uint4*>(x_.data);
  }
  TILEPIPE_DEVICE int piece() const {
    return block_.lane % 8;
  }
  TILEPIPE_DEVICE std::uint32_t offset_of(int row) const {
    return row * kBlockRowBytes + (piece() ^ row % 8) * 16;
  }

  /// Box `k` is the k-th 128 bytes of each row.
  TILEPIPE_DEVICE void load_box(std::uint32_t target, int k) const {
    if ((k + 1) * 8 * piece_columns() > static_cast<int>(x_.columns)) {
      load_last_box(target, k);
    } else if (rows_ >= kWarpgroupRows) {
      load_whole_box</*kMayLack=*/false>(target, k);
    } else {
      load_whole_box</*kMayLack=*/true>(target, k);
    }
  }

  TILEPIPE_DEVICE void load_scales(std::uint32_t target, int k) const {
#pragma unroll
    for (int i = 0; i < kWarpgroupRows / 32; ++i) {
      const int row = i * 32 + block_.lane;
      if (row < rows_) {
        ptx::load_word(block_.scales_at(target) + row * sizeof(float),
                       scales_->data + k * scales_->stride + own_scales_[i]);
      }
    }
    __syncwarp();
  }

  /// Of each 16 rows, a lane takes four adjacent ones.
  template <bool kMayLack>
  TILEPIPE_DEVICE void load_whole_box(std::uint32_t target, int k) const {
    const uint4* source = x() + (k * 8 + piece());
    const int own = block_.lane / 8 * 4;
    const auto* own_starts = reinterpret_cast<const uint4*>(starts() + own);
    uint4 next = own_starts[0];
#pragma unroll
    for (int row = 0; row < kWarpgroupRows; row += 16) {
      if (kMayLack && row == 16 && rows_ <= 16) break;
      const std::uint32_t each[] = {next.x, next.y, next.z, next.w};
      if (row + 16 < kWarpgroupRows) next = own_starts[(row + 16) / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_piece<kMayLack>(target + offset_of(own + i) + row * kBlockRowBytes, source,
                                  each[i]);
      }
    }
  }

  /// The columns past the end of x must be zeros.
  TILEPIPE_DEVICE void load_last_box(std::uint32_t target, int k) const {
    const int left = static_cast<int>(x_.columns) - (k * 8 + piece()) * piece_columns();
    const int columns = max(0, min(left, piece_columns()));
    const uint4* source = x() + (columns > 0 ? k * 8 + piece() : 0);
#pragma unroll 1
    for (int first = 0; first < smaller(rows_, kWarpgroupRows); first += 4) {
      const int row = first + block_.lane / 8;
      ptx::load_piece(target + offset_of(row), source, starts()[row],
                      columns * (16 / piece_columns()));
    }
  }

  const Block& block_;
  const ConstMatrix& x_;
  const TokenScales* scales_;
  int rows_;
  int own_scales_[kWarpgroupRows / 32] = {};  ///< Those that this lane loads, in a K block.
};

}  // namespace tilepipe::kernels::hopper
