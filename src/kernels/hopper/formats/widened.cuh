// MXFP8 or 4-bit weights and 16-bit tokens. Hopper has no instruction for them, so each thread
// widens its weights in registers, where wgmma can take its 64-row operand from.
#pragma once

#include "kernels/common/widen.cuh"
#include "kernels/hopper/formats/block_walk.cuh"
#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

/// Adds a task's product to the accumulators. It fetches the scales of two K blocks at a time.
template <KernelConfig kConfig, DType kDType, Codes kCodes, int kWidth>
class WidenedLoop {
 public:
  /// A thread's two rows are those of two columns, or the gate and the up of one.
  TILEPIPE_DEVICE WidenedLoop(const WarpTile& tile, const GroupFetcher& fetcher)
      : block_(tile.block),
        fetcher_(fetcher),
        column_(tile.work.k_begin * kConfig.block_k + tile.lane % 4 * kLaneColumns),
        loaded_(fetcher.fetch<kCodes>(column_)) {
    constexpr int kRowBytes = kConfig.weight_row_bytes;
    const int row = tile.warp * (tile.is_gated ? 8 : kWarpRows) + tile.lane / 4;
    const int swizzle = tile.lane / 4 * kRowBytes / kBlockRowBytes * 16;
    first_row_ = ptx::shared_address(block_.shared.ring) + block_.weight_offset() +
                 row * kRowBytes + swizzle;
    to_second_row_ = (tile.is_gated ? kWarpgroupRows : 8) * kRowBytes;
  }

  /// Each block ends with a wait for its product, while the other warpgroup multiplies. Registers
  /// that are in flight from one round to the next would stay taken in all of the kernel.
  TILEPIPE_DEVICE void run(const Product& product, RingReader& ring, ptx::Accumulators& acc) {
    BlockWalk<kConfig.gathers> walk(product, ring);
    take_scales();
    ptx::pin<kWidth / 2>(acc);
    walk.run([&](std::uint32_t offset) {
      add_block(product, offset, acc);
      walk.look_ahead();
      take_scales();
      ptx::wgmma_wait<0>();
      walk.release();
    });
    ptx::pin<kWidth / 2>(acc);
  }

 private:
  using Group = HeldGroup<kDType, kCodes>;
  static_assert(kConfig.block_k == 2 * kLaneColumns);
  /// FP16 lacks the range of MXFP8's scales.
  static constexpr bool kScalesProducts = are_fp8(kCodes) && kDType == DType::kFloat16;
  static constexpr DType kScaleType = kScalesProducts ? DType::kBFloat16 : kDType;

  TILEPIPE_DEVICE void take_scales() {
    first_source_ ^= 2;
    if (first_source_ != 0) return;
    words_ = fetcher_.decode<kScaleType, kCodes>(loaded_);
    column_ += 2 * kConfig.block_k;
    loaded_ = fetcher_.fetch<kCodes>(column_);
  }

  /// A block's tokens are two swizzled boxes, one after the other.
  TILEPIPE_DEVICE void add_block(const Product& product, std::uint32_t offset,
                                 ptx::Accumulators& acc) const {
    const std::uint32_t rows[] = {first_row_ + offset, first_row_ + offset + to_second_row_};
    const auto load = [&](int group) {
      return Group(rows, group, words_, first_source_ + group / 2, block_.lane);
    };
    const auto tokens = [&](int group) {
      return product.wide_place + (offset + group / 2 * (block_.weight_offset() / 2)) / 16;
    };
    if constexpr (kWidth <= kTileRows && !kScalesProducts) {
      // Short products hide no latency, but leave the registers for a whole block.
      const Group all[] = {load(0), load(1), load(2), load(3)};
#pragma unroll
      for (int i = 0; i < 4; ++i) all[i].template start<kWidth, 3>(acc, tokens(i));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) add_group(load(i), tokens(i), acc);
    }
  }

  static TILEPIPE_DEVICE void add_group(const Group& group, std::uint32_t tokens,
                                        ptx::Accumulators& acc) {
    if constexpr (kScalesProducts) {
      float unscaled[kWidth / 2];
      group.template start<kWidth, 1>(unscaled, tokens, /*keep=*/false);
      ptx::wgmma_wait<0>();
      ptx::pin<kWidth / 2>(unscaled);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i)
        acc[i] += __uint_as_float(group.word(i / 2 % 2) << 16) * unscaled[i];
      ptx::pin<kWidth / 2>(acc);
    } else {
      group.template start<kWidth, 1>(acc, tokens);
    }
  }

  const Block& block_;
  const GroupFetcher& fetcher_;
  int column_;
  GroupFetcher::Loaded loaded_;
  GroupWords words_{};
  int first_source_ = 2;  ///< The lane of a row that has the scales of the block's first box.
  std::uint32_t first_row_;
  std::uint32_t to_second_row_;
};

/// `kMostTokens` bounds those of a tile.
template <MainLoop kMainLoop, int kMostTokens = traits(kMainLoop).max_tile_width>
class WidenedFormat : public FormatDefaults<kMainLoop> {
 public:
  template <int kStages>
  using Operands = WidenedOperands<kStages>;
  static constexpr int kAccumulators = kMostTokens / 2;
  static constexpr bool kFusesEpilogue = kMostTokens > kTileRows;  ///< Or it would spill.
  static constexpr bool kStaggers = false;
  static constexpr bool kHasSpareRegisters = false;
  static constexpr bool serves(DType) { return true; }

  template <int kStages>
  TILEPIPE_DEVICE explicit WidenedFormat(const WidenedOperands<kStages>& operands)
      : dtype_(operands.dtype), gate_(operands.gate), stages_(operands.stages) {}

  TILEPIPE_DEVICE AnyElement element() const { return AnyElement(dtype_); }

  /// Later token tiles and pieces of K find the scales in L2.
  TILEPIPE_DEVICE void prefetch_scales(const Tile& tile) const {
    const Task& work = tile.work;
    if (!work.has_tile || work.split > 0 || (!tile.block.config.is_ragged && work.row_tile > 0))
      return;
    const int first = tile.first_column();
    const int rows = smaller(tile.stage.tile_columns.value, tile.stage.outputs - first);
    if (ptx::elect_one()) {
      prefetch_groups(stages_[work.stage], work.weight, first, rows);
      if (tile.is_gated) prefetch_groups(gate_, work.weight, first, rows);
    }
    __syncwarp();
  }

  /// It runs at the next widened_width() above the task's tokens. The columns past those hold
  /// whatever follows them in the ring, and are not stored.
  template <KernelConfig kConfig>
  TILEPIPE_DEVICE void multiply(const WarpTile& tile, const Product& product, RingReader& ring,
                                ptx::Accumulators& acc) const {
    const GroupScales& weight = stages_[tile.work.stage];
    GroupFetcher fetcher(weight);
    const int row =
        tile.first_column() + tile.warp * (tile.is_gated ? 8 : kWarpRows) + tile.lane / 4;
    const auto set_row = [&](int index, const GroupScales& source, int below) {
      fetcher.set_row(index, source, tile.work.weight, min(row + below, tile.stage.outputs - 1));
    };
    if (tile.is_gated) {
      set_row(0, gate_, 0);
    } else {
      set_row(0, weight, 0);
    }
    set_row(1, weight, tile.is_gated ? 0 : 8);
    const float factors[] = {fetcher.global_scale(0), fetcher.global_scale(1)};

    if (dtype_ == DType::kBFloat16) {
      run<kConfig, DType::kBFloat16>(tile, fetcher, product, ring, acc);
    } else {
      run<kConfig, DType::kFloat16>(tile, fetcher, product, ring, acc);
    }
    if (kMainLoop == MainLoop::k4Bit && weight.scale_type == ScaleType::kE4M3) {
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) acc[i] *= factors[i / 2 % 2];
    }
  }

 private:
  /// Chooses the loop among those numbered kLow to kHigh, two for each width. With lambdas, as in
  /// with_width(), nvcc would make calls of them.
  template <KernelConfig kConfig, DType kDType, int kLow = 0,
            int kHigh = 2 * widened_width_number(kMostTokens) + 1>
  TILEPIPE_DEVICE void run(const WarpTile& tile, const GroupFetcher& fetcher,
                           const Product& product, RingReader& ring, ptx::Accumulators& acc) const {
    constexpr Codes kFirst = kMainLoop == MainLoop::kMxfp8 ? Codes::kE4M3 : Codes::kInteger;
    constexpr Codes kSecond = kMainLoop == MainLoop::kMxfp8 ? Codes::kE5M2 : Codes::kE2M1;
    if constexpr (kLow == kHigh) {
      WidenedLoop<kConfig, kDType, kLow % 2 == 0 ? kFirst : kSecond, widened_width(kLow / 2)>(
          tile, fetcher)
          .run(product, ring, acc);
    } else {
      constexpr int kMiddle = (kLow + kHigh) / 2;
      const int number = 2 * widened_width_number(tile.work.rows) +
                         (stages_[tile.work.stage].codes == kSecond ? 1 : 0);
      if (number <= kMiddle) {
        run<kConfig, kDType, kLow, kMiddle>(tile, fetcher, product, ring, acc);
      } else {
        run<kConfig, kDType, kMiddle + 1, kHigh>(tile, fetcher, product, ring, acc);
      }
    }
  }

  DType dtype_;
  const GroupScales& gate_;
  const GroupScales* stages_;
};
static_assert(WeightFormat<WidenedFormat<MainLoop::k4Bit>>);

}  // namespace tilepipe::kernels::hopper
