// MXFP8 weights and 16-bit tokens. Hopper has no instruction for them, so each thread expands its
// weights in registers, where wgmma can take its 64-row operand from.
//
// BF16 has the range of the scales, so they go into the weights. FP16 has not: there each 32 of K
// are multiplied unscaled into accumulators of their own, which are then scaled in FP32.
#pragma once

#include "kernels/hopper/formats/block_walk.cuh"
#include "kernels/hopper/formats/scales.cuh"

namespace tilepipe::kernels::hopper {

template <bool kGathers, DType kDType, Fp8Format kFormat, int kWidth>
class Mxfp8Loop {
 public:
  /// A thread's two rows are those of two columns, or the gate and the up of one.
  TILEPIPE_DEVICE Mxfp8Loop(const WarpTile& tile, const Product& product, RingReader& ring)
      : block_(tile.block), product_(product), ring_(ring) {
    const int row = tile.warp * (tile.is_gated ? 8 : kWarpRows) + tile.lane / 4;
    row_offset_ = block_.weight_offset() + row * kBlockRowBytes;
    in_row_ = tile.lane / 4 * 16 + tile.lane % 4 * 2;
    to_second_row_ = (tile.is_gated ? kWarpgroupRows : 8) * kBlockRowBytes;
  }

  /// The next block's weights are read while the tensor cores run, if they have come.
  TILEPIPE_DEVICE void run(ptx::Accumulators& acc) {
    BlockWalk<kGathers> walk(product_, ring_);
    const auto read = [&](std::uint32_t offset) { read_weights(offset); };
    walk.run(read, [&](std::uint32_t offset) {
      const auto read_next = [&] {
        walk.look_ahead();
        read_weights(walk.filled_offset());
      };
      if constexpr (kDType == DType::kBFloat16) {
        add_scaled_weights(acc, offset, read_next);
      } else {
        add_scaled_products(acc, offset, read_next);
      }
      walk.release();
    });
  }

 private:
  static constexpr int kStepK = 16;
  static constexpr int kSteps = traits(MainLoop::kMxfp8).block_k / kStepK;
  static constexpr int kScaleSteps = fp8::kMxValues / kStepK;

  TILEPIPE_DEVICE void read_weights(std::uint32_t offset) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t start = offset + row_offset_ + row * to_second_row_;
      scale_bytes_[row] = *reinterpret_cast<const std::uint32_t*>(block_.scales_of(start));
      const std::uint32_t first = ptx::shared_address(block_.shared.ring) + start + in_row_;
#pragma unroll
      for (int i = 0; i < kSteps * 2; ++i) {
        bytes_[i / 2][i % 2 * 2 + row] = ptx::load_shared((first ^ i / 2 * 16) + i % 2 * 8);
      }
    }
  }

  /// Scales 2 * half and the next of a row, as BF16.
  TILEPIPE_DEVICE __nv_bfloat162 scale_pair(int row, int half) const {
    constexpr std::uint32_t kLeastPair = 0x00400040;  // 2^-127, which a shift would make zero.
    const std::uint32_t spread = __byte_perm(scale_bytes_[row], 0, half == 0 ? 0x4140 : 0x4342);
    const std::uint32_t bits = __vmaxu2(spread << 7, kLeastPair);
    const auto pair = reinterpret_cast<const __nv_bfloat162&>(bits);
    return __hfma2(pair, __float2bfloat162_rn(0), pair);  // Byte 255 is NaN, not infinity.
  }

  TILEPIPE_DEVICE void decode_scales() {
#pragma unroll
    for (int i = 0; i < 4; ++i) scales_[i % 2][i / 2] = scale_pair(i % 2, i / 2);
  }

  TILEPIPE_DEVICE __nv_bfloat16 scale_of(int row, int step) const {
    const int number = step / kScaleSteps;
    return number % 2 == 0 ? scales_[row][number / 2].x : scales_[row][number / 2].y;
  }

  TILEPIPE_DEVICE void expand(int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t pair = expand_to_halves<kFormat>(bytes_[step][i]);
      if constexpr (kDType == DType::kBFloat16) {
        constexpr std::uint32_t kUpperHalves = 0x7632;
        const float2 values = FixedElement<DType::kFloat16>::unpack(pair);
        pair = __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), kUpperHalves);
        const __nv_bfloat162 scaled = __hmul2_rn(reinterpret_cast<const __nv_bfloat162&>(pair),
                                                 __bfloat162bfloat162(scale_of(i % 2, step)));
        pair = reinterpret_cast<const std::uint32_t&>(scaled);
      }
      held_[step][i] = pair;
    }
    ptx::pin_held(held_[step]);
  }

  /// A block's tokens are two swizzled boxes, one after the other.
  TILEPIPE_DEVICE void start(float* acc, std::uint32_t offset, int step, bool keep) {
    constexpr int kBoxSteps = kBlockK / kStepK;
    const std::uint32_t tokens = offset + step / kBoxSteps * (block_.weight_offset() / 2) +
                                 step % kBoxSteps * kStepK * kElementBytes;
    ptx::wgmma_held<kDType, kWidth>(
        acc, held_[step], ptx::operand_descriptor(product_.wide_place + tokens / 16), keep);
  }

  /// The second half is expanded while the first is multiplied.
  template <typename Meanwhile>
  TILEPIPE_DEVICE void add_scaled_weights(ptx::Accumulators& acc, std::uint32_t offset,
                                          Meanwhile while_multiplying) {
    decode_scales();
    ptx::pin<kWidth / 2>(acc);
#pragma unroll
    for (int first = 0; first < kSteps; first += kSteps / 2) {
#pragma unroll
      for (int step = first; step < first + kSteps / 2; ++step) expand(step);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = first; step < first + kSteps / 2; ++step) start(acc, offset, step, true);
      ptx::wgmma_commit();
    }
    while_multiplying();
    ptx::wgmma_wait<0>();
    ptx::pin<kWidth / 2>(acc);
  }

  template <typename Meanwhile>
  TILEPIPE_DEVICE void add_scaled_products(ptx::Accumulators& acc, std::uint32_t offset,
                                           Meanwhile while_multiplying) {
    decode_scales();
    float unscaled[kWidth / 2];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) expand(step);
#pragma unroll
    for (int step = 0; step < kSteps; step += kScaleSteps) {
      ptx::wgmma_fence();
      start(unscaled, offset, step, false);
      start(unscaled, offset, step + 1, true);
      ptx::wgmma_commit();
      if (step == 0) while_multiplying();
      const float scales[] = {__bfloat162float(scale_of(0, step)),
                              __bfloat162float(scale_of(1, step))};
      ptx::wgmma_wait<0>();
      ptx::pin<kWidth / 2>(unscaled);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) acc[i] += scales[i / 2 % 2] * unscaled[i];
      ptx::pin<kWidth / 2>(acc);
    }
  }

  const Block& block_;
  const Product& product_;
  RingReader& ring_;
  std::uint32_t row_offset_;
  std::uint32_t in_row_;
  std::uint32_t to_second_row_;
  std::uint32_t scale_bytes_[2];
  __nv_bfloat162 scales_[2][2];
  std::uint32_t bytes_[kSteps][4];  ///< Two in each.
  std::uint32_t held_[kSteps][4];
};

/// Brings the four MXFP8 scales of each weight row.
class MxScaleLoader {
 public:
  TILEPIPE_DEVICE MxScaleLoader(const Tile& tile, const auto& format, const StageScales& scales)
      : block_(tile.block), tile_(tile), scales_(scales) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const WeightRow run = format.row(tile, i * 32 / kRunRows * kRunRows);
      const int in_run = smaller(i * 32 % kRunRows + block_.lane, run.rows_after);
      rows_[i] = ptx::pinned(run.scales<std::uint8_t>(0) +
                             in_run * run.source.row_stride * run.source.row_step);
    }
  }

  TILEPIPE_DEVICE void operator()(std::uint32_t slot, ptx::Barrier& filled, int k,
                                  int blocks) const {
    if (!tile_.work.has_tile) return;
    std::uint32_t target = block_.scales_at(slot + block_.weight_offset()) + block_.lane * 4;
#pragma unroll 1
    for (const int end = k + blocks; k < end; ++k) {
      // Past the row's end there may be anything, and NaN times zero is NaN.
      const int bytes = smaller(scales_.scale_columns - 4 * k, 4);
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i)
        ptx::load_word(target + i * 32 * 4, rows_[i] + 4 * k, bytes);
      target += tile_.operands.block_bytes / kRingBytesPerScaleByte;
    }
    ptx::hold_for_pieces(filled);
    __syncwarp();
  }

 private:
  static constexpr int kLaneRows = kTileRows / 32;

  const Block& block_;
  const Tile& tile_;
  const StageScales& scales_;
  const std::uint8_t* rows_[kLaneRows];
};

struct Mxfp8WeightFormat : ScaledFormat<MainLoop::kMxfp8> {
  static constexpr bool kStaggers = false;

  using ScaledFormat::ScaledFormat;

  TILEPIPE_DEVICE MxScaleLoader weight_scale_loads(const Tile& tile) const {
    return {tile, *this, stages_[tile.work.stage]};
  }

  /// It runs at the next power of two above the task's tokens. The columns past those hold whatever
  /// follows them in the ring, and are not stored.
  template <KernelConfig kConfig>
  TILEPIPE_DEVICE void multiply(const WarpTile& tile, const Product& product, RingReader& ring,
                                ptx::Accumulators& acc) const {
    const int doublings = 32 - __clz((tile.work.rows - 1) / 16);
    with_encoding(tile, [&](auto encoding) {
      with_width<1, 0, 3>(doublings, [&](auto shift) {
        constexpr Fp8Format kFormat = decltype(encoding)::value;
        constexpr int kWidth = 16 << shift.value;
        if (dtype_ == DType::kBFloat16) {
          Mxfp8Loop<kConfig.gathers, DType::kBFloat16, kFormat, kWidth>(tile, product, ring)
              .run(acc);
        } else {
          Mxfp8Loop<kConfig.gathers, DType::kFloat16, kFormat, kWidth>(tile, product, ring)
              .run(acc);
        }
      });
    });
  }
};
static_assert(WeightFormat<Mxfp8WeightFormat>);

}  // namespace tilepipe::kernels::hopper
