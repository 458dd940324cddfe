// FP8 tokens and weights, with FP32 scales.
//
// The tensor cores multiply one K block into accumulators of its own, which are then scaled and
// added to the tile's in FP32. Registers allow that for 128 of the width at a time. While one
// warpgroup adds, the other multiplies.
#pragma once

#include "core/fp8.hpp"
#include "kernels/hopper/chunks.cuh"
#include "kernels/hopper/formats/block_walk.cuh"
#include "kernels/hopper/formats/scales.cuh"

namespace tilepipe::kernels::hopper {

static_assert(traits(MainLoop::kFp8).rows_per_scale == kRunRows);

template <bool kGathers, Fp8Format kFormat, int kWidth>
class Fp8Loop {
 public:
  TILEPIPE_DEVICE Fp8Loop(const WarpTile& tile, const Product& product, RingReader& ring)
      : block_(tile.block),
        product_(product),
        ring_(ring),
        own_row_(tile.warp * kWarpRows + tile.lane / 4) {}

  TILEPIPE_DEVICE void run(ptx::Accumulators& acc) {
    BlockWalk<kGathers> walk(product_, ring_);
    const auto nothing = [](auto...) {};
    walk.run([&](std::uint32_t offset) {
      if constexpr (kLastPart > 0) add_part<0, kLastPart>(acc, offset, nothing, nothing);
      add_part<kLastPart, kWidth - kLastPart>(
          acc, offset, [&] { walk.look_ahead(); }, [&](bool is_read) { walk.release(is_read); });
    });
  }

 private:
  static constexpr int kPartWidth = 128;
  static constexpr int kLastPart = kWidth > kPartWidth ? kPartWidth : 0;  ///< Where it starts.

  /// Token scale times weight scale, for each run of the part and each of a thread's two rows.
  struct Factors {
    float of[2][2];

    /// Always, since no product has these bits. But what depends on the answer cannot overtake the
    /// reads of the scales, which is cheaper than a fence before the slot's release.
    TILEPIPE_DEVICE bool are_read() const {
      constexpr std::uint32_t kSignallingNan = 0x7F800001;
      return __float_as_uint(of[0][0]) != kSignallingNan &&
             __float_as_uint(of[0][1]) != kSignallingNan;
    }
  };

  template <int kFirst, int kPart, typename Meanwhile, typename Afterwards>
  TILEPIPE_DEVICE void add_part(ptx::Accumulators& acc, std::uint32_t offset,
                                Meanwhile while_multiplying, Afterwards when_read) {
    float own[kPart / 2];
    // Registers of its own for a narrower second part would leave too few for the widest tile.
    float* unscaled = kFirst > 0 && kPart < kPartWidth ? acc + kWidth / 2 : own;
    start<kFirst, kPart>(unscaled, offset);
    const Factors factors = factors_of<kFirst>(offset);
    while_multiplying();
    ptx::wgmma_wait<0>();
    when_read(factors.are_read());
    add<kPart>(acc + kFirst / 2, unscaled, factors);
  }

  template <int kPart>
  static TILEPIPE_DEVICE void add(float* acc, float* unscaled, const Factors& factors) {
    ptx::pin<kPart / 2>(unscaled);
#pragma unroll
    for (int i = 0; i < kPart / 2; ++i) {
      acc[i] += factors.of[i / (kRunRows / 2)][i / 2 % 2] * unscaled[i];
    }
    ptx::pin<kPart / 2>(acc);
  }

  template <int kFirst, int kPart>
  TILEPIPE_DEVICE void start(float* unscaled, std::uint32_t offset) const {
    constexpr int kStepBytes = 32;
    const std::uint32_t tokens = product_.rows_place + offset / 16;
    const std::uint32_t weights = product_.wide_place + (offset + kFirst * kBlockRowBytes) / 16;
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockRowBytes / kStepBytes; ++step) {
      ptx::wgmma_fp8<kFormat, kPart>(
          unscaled, ptx::operand_descriptor(tokens + step * kStepBytes / 16),
          ptx::operand_descriptor(weights + step * kStepBytes / 16), step > 0 ? 1 : 0);
    }
    ptx::wgmma_commit();
  }

  template <int kFirst>
  TILEPIPE_DEVICE Factors factors_of(std::uint32_t offset) const {
    const float* tokens = reinterpret_cast<const float*>(block_.scales_of(offset)) + own_row_;
    const float2 weights = reinterpret_cast<const float2*>(
        block_.scales_of(offset + block_.weight_offset()))[kFirst / kPartWidth];
    return {{{tokens[0] * weights.x, tokens[8] * weights.x},
             {tokens[0] * weights.y, tokens[8] * weights.y}}};
  }

  const Block& block_;
  const Product& product_;
  RingReader& ring_;
  int own_row_;
};

/// Stands in for the block scales of a weight whose scales are per row.
static __device__ const float kUnitScale = 1;

/// Brings a float for each run of kRunRows. A lane takes one run of one of the slot's blocks.
class BlockScaleLoader {
 public:
  TILEPIPE_DEVICE BlockScaleLoader(const Tile& tile, const auto& format) : block_(tile.block) {
    static_assert(kRuns * kMaxSlotDepth <= 32);
    const int run = block_.lane % kRuns;
    const WeightRow row = format.row(tile, run * kRunRows);
    const bool is_used = tile.work.has_tile && run * kRunRows < tile.stage.plan.tile_width;
    own_block_ = is_used ? block_.lane / kRuns : kMaxSlotDepth;
    stride_ = row.source.is_per_row ? 0 : row.source.column_stride;
    first_ = row.source.is_per_row ? &kUnitScale
                                   : row.scales(fp8::shifts_of(Recipe::kFp8Block).row_shift);
    first_ += own_block_ * stride_;
    target_ =
        (own_block_ * tile.operands.block_bytes + block_.weight_offset()) / kRingBytesPerScaleByte +
        run * sizeof(float);
  }

  TILEPIPE_DEVICE void operator()(std::uint32_t slot, ptx::Barrier& filled, int k,
                                  int blocks) const {
    if (own_block_ < blocks) {
      ptx::load_word(block_.scales_at(slot) + target_, first_ + k * stride_);
      ptx::hold_for_pieces(filled);
    }
    __syncwarp();
  }

 private:
  static constexpr int kRuns = kMaxTileWidth / kRunRows;

  const Block& block_;
  const float* first_;
  std::int64_t stride_;
  int own_block_;
  std::uint32_t target_;
};

/// Brings the scales of tokens that lie one after another. They are published with the tokens.
struct TokenScaleLoader {
  const Tile& tile;
  const TokenScales& scales;

  TILEPIPE_DEVICE void operator()(std::uint32_t slot, ptx::Barrier& filled, int k,
                                  int blocks) const {
    if (!tile.work.has_tile) return;
    const int bytes = round_up(tile.work.rows, 8) * static_cast<int>(sizeof(float));
    if (ptx::elect_one()) {
      filled.expect(blocks * bytes);
#pragma unroll 1
      for (int i = 0; i < blocks; ++i) {
        ptx::load_bytes(tile.block.scales_at(slot + i * tile.operands.block_bytes),
                        scales.data + (k + i) * scales.stride + tile.first_token(), bytes, filled);
      }
    }
    __syncwarp();
  }
};

class Fp8WeightFormat : public FormatDefaults<MainLoop::kFp8> {
 public:
  template <int kStages>
  using Operands = ScaleOperands<kStages>;
  static constexpr int kHelperRegisters = 56;
  static constexpr int kInstrumentedHelperRegisters = 72;
  static constexpr bool kHasSpareRegisters = false;
  static constexpr bool kWarmsUp = true;
  /// A vector's registers are in order, so this puts each accumulator in another bank of the
  /// register file than the value that the loop adds to it. That speeds the loop up by an eighth.
  static constexpr int kPartialFlip = 1;

  static constexpr bool serves(DType) { return true; }

  template <int kStages>
  TILEPIPE_DEVICE explicit Fp8WeightFormat(const ScaleOperands<kStages>& operands)
      : dtype_(operands.dtype), gate_(operands.gate), stages_(operands.stages) {}

  TILEPIPE_DEVICE AnyElement element() const { return AnyElement(dtype_); }
  TILEPIPE_DEVICE WeightRow row(const Tile& tile, int in_tile) const {
    return {tile, gate_, stages_[tile.work.stage].weight, in_tile};
  }

  TILEPIPE_DEVICE BlockScaleLoader weight_scale_loads(const Tile& tile) const {
    return {tile, *this};
  }
  TILEPIPE_DEVICE const TokenScales* token_scales(int stage) const { return &stages_[stage].input; }
  TILEPIPE_DEVICE TokenScaleLoader token_scale_loads(const Tile& tile) const {
    return {tile, stages_[tile.work.stage].input};
  }

  template <KernelConfig kConfig>
  TILEPIPE_DEVICE void multiply(const WarpTile& tile, const Product& product, RingReader& ring,
                                ptx::Accumulators& acc) const {
    with_encoding(tile, [&](auto encoding) {
      const auto run = [&](auto width) {
        Fp8Loop<kConfig.gathers, decltype(encoding)::value, width.value>(tile, product, ring)
            .run(acc);
      };
      if constexpr (!kConfig.is_ragged) {
        if (tile.stage.product_width < kRunRows) return run(Constant<kRunRows / 2>{});
      }
      with_width<kRunRows>(tile.stage.product_width, run);
    });
  }

  /// A weight with a scale for each row has no others. It multiplies the row's finished column.
  TILEPIPE_DEVICE bool has_output_scales(const WarpTile& tile) const {
    return (stages_[tile.work.stage].weight.is_per_row || (tile.is_gated && gate_.is_per_row)) &&
           tile.work.is_finisher && tile.is_active;
  }

  /// The main loop has no registers to hold them, so they only move to L2 before it.
  TILEPIPE_DEVICE void prefetch_output_scales(const WarpTile& tile) const {
    if (!has_output_scales(tile)) return;
    const WeightRow row = this->row(tile, tile.lane * (kMaxTileWidth / 32));
    if (row.source.is_per_row) ptx::prefetch_line(row.scales(0));
    __syncwarp();
  }

  /// Each lane fetches two adjacent scales of every 64.
  TILEPIPE_DEVICE void apply_output_scales(const WarpTile& tile, ptx::Accumulators& acc) const {
    if (!has_output_scales(tile)) return;
    float scales[kMaxChunks][2];
#pragma unroll
    for (int i = 0; i < 2 * kMaxChunks; ++i) {
      const WeightRow row = this->row(tile, i / 2 * kChunkColumns + tile.lane * 2 + i % 2);
      scales[i / 2][i % 2] = __ldcg(row.source.is_per_row ? row.scales(0) : &kUnitScale);
    }
#pragma unroll
    for (int fragment = 0; fragment < kMaxTileWidth / 8; ++fragment) {
      if (fragment % kChunkFragments == 0 && fragment * 8 >= tile.stage.product_width) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale = __shfl_sync(~0U, scales[fragment / kChunkFragments][i],
                                        fragment % kChunkFragments * 4 + tile.lane % 4);
        acc[fragment * 4 + i] *= scale;
        acc[fragment * 4 + 2 + i] *= scale;
      }
    }
  }

  /// Quantises this thread's `values` for the next layer. A chunk is then 128 columns, with a scale
  /// for each token. `for_each_reader` is the operation's.
  TILEPIPE_DEVICE void write_quantized_chunk(const WarpTile& tile, ChunkWriter& writer, int chunk,
                                             const float* values, auto for_each_reader) const {
    constexpr int kChunkValues = kTokenScaleValues / 2;
    float peaks[2][4] = {};  // Four for each row, so that no maximum waits for the one before.
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      float& peak = peaks[i / 2 % 2][i / 4 % 4];
      peak = fmaxf(peak, fabsf(values[i]));
    }
    float scales[2];
    float inverses[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float peak = fmaxf(fmaxf(peaks[row][0], peaks[row][1]), fmaxf(peaks[row][2], peaks[row][3]));
      peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, 1));
      scales[row] = fp8::token_scale(fmaxf(peak, __shfl_xor_sync(~0U, peak, 2)));
      inverses[row] = reciprocal_of_scale(scales[row]);
    }

    const int row = tile.warp % 4 * kWarpRows + tile.lane / 4;
    const std::uint32_t first =
        writer.acquire() + row * kBlockRowBytes + tile.lane / 4 * 16 + tile.lane % 4 * 2;
#pragma unroll
    for (int pair = 0; pair < kChunkValues / 2; ++pair) {
      const int fragment = pair / 2;
      const float inverse = inverses[pair % 2];
      ptx::store_shared(
          (first ^ fragment / 2 * 16) + fragment % 2 * 8 + pair % 2 * 8 * kBlockRowBytes,
          pack_e4m3(values[2 * pair] * inverse, values[2 * pair + 1] * inverse));
    }
    ptx::fence_shared_for_tma();  // In each writing thread, before the barrier.
    const int half = tile.lane % 2;
    store_token_scale(tile, for_each_reader, chunk,
                      tile.warp * kWarpRows + half * 8 + tile.lane / 4,
                      half == 0 ? scales[0] : scales[1], tile.lane % 4 < 2 && !tile.is_warm_up);
    writer.hand_over(!tile.is_warm_up);
  }

 private:
  /// Calls `action` with the weights' encoding as a compile-time constant.
  TILEPIPE_DEVICE void with_encoding(const Tile& tile, auto action) const {
    if (stages_[tile.work.stage].format == Fp8Format::kE4M3) {
      action(Constant<Fp8Format::kE4M3>{});
    } else {
      action(Constant<Fp8Format::kE5M2>{});
    }
  }

  /// Straight to global memory. The store warp publishes it with the chunk that is handed over
  /// next.
  TILEPIPE_DEVICE void store_token_scale(const WarpTile& tile, auto for_each_reader, int chunk,
                                         int row, float scale, bool is_wanted) const {
    const int column = tile.first_column() + chunk * kTokenScaleValues;
    if (column >= tile.stage.outputs) return;
    for_each_reader(
        column, stages_[tile.work.stage].output, [&](const TokenScales& scales, int first) {
          const int number = (column - first) / kTokenScaleValues;
          float* target = scales.data + number * scales.stride + tile.first_token() + row;
          if (is_wanted && row < tile.work.rows) __stcg(target, scale);
        });
  }

  DType dtype_;
  const ScaleSource& gate_;
  const StageScales* stages_;
};
static_assert(WeightFormat<Fp8WeightFormat>);

}  // namespace tilepipe::kernels::hopper
