// The loads that bring scales beside a slot of the ring. Each is a `gather` of RingWriter::stream.
#pragma once

#include "core/scales.hpp"
#include "kernels/chain/fp8_loop.cuh"
#include "kernels/chain/ring.cuh"

namespace tilepipe::kernels {

/// One of a tile's weight rows, which are the gate's and then the others.
struct WeightRow {
  __device__ __forceinline__ WeightRow(const Block& block, const Task& work, int in_tile) {
    const StageSchedule& stage = block.stage(work);
    const int gate_rows = block.is_gated(work) ? stage.tile_columns.value : 0;
    const bool is_gate = in_tile < gate_rows;
    const ScaleSource& gate = *block.gate_scales;
    const ScaleSource& other = block.scales[work.stage].weight;
    // Field by field: a choice between addresses of parameters would take them off their fast path.
    const auto pick = [&](auto ScaleSource::*field) {
      return is_gate ? +(gate.*field) : +(other.*field);
    };
    source = {
        pick(&ScaleSource::data),           pick(&ScaleSource::expert_stride),
        pick(&ScaleSource::row_stride),     pick(&ScaleSource::column_stride),
        pick(&ScaleSource::first_row),      static_cast<std::int16_t>(pick(&ScaleSource::row_step)),
        pick(&ScaleSource::is_per_row) != 0};
    // Rows past the edge are zeros, so any scale of the tensor will do.
    const int column = block.first_column(work) + in_tile - (is_gate ? 0 : gate_rows);
    rows_after = max(stage.outputs - 1 - column, 0);
    stored_row = source.first_row + smaller(column, stage.outputs - 1) * source.row_step;
    matrix = block.form == Form::kExperts ? work.weight : 0;
  }

  /// The row's first scale, where 2^row_shift rows share theirs.
  template <typename Scale>
  [[nodiscard]] __device__ __forceinline__ const Scale* scales(int row_shift) const {
    return static_cast<const Scale*>(source.data) + matrix * source.expert_stride +
           (stored_row >> row_shift) * source.row_stride;
  }

  ScaleSource source;
  int stored_row;
  int rows_after;  ///< In the same weight.
  int matrix;
};

/// Stands in for the block scales of a weight whose scales are per row.
static __device__ const float kUnitScale = 1;

/// Brings a float for each run of kScaleRunRows. A lane takes one run of one of the slot's blocks.
class BlockScaleLoader {
 public:
  __device__ __forceinline__ BlockScaleLoader(const Block& block, const Task& work)
      : block_(block) {
    static_assert(kRuns * kMaxSlotDepth <= 32);
    const int run = block.lane % kRuns;
    const WeightRow row(block, work, run * kScaleRunRows);
    const bool is_used = work.has_tile && run * kScaleRunRows < block.stage(work).plan.tile_width;
    own_block_ = is_used ? block.lane / kRuns : kMaxSlotDepth;
    stride_ = row.source.is_per_row ? 0 : row.source.column_stride;
    first_ = row.source.is_per_row ? &kUnitScale
                                   : row.scales<float>(fp8::shifts_of(Recipe::kFp8Block).row_shift);
    first_ += own_block_ * stride_;
    target_ = (own_block_ * block.operands(work).block_bytes + block.weight_offset()) /
                  kRingBytesPerScaleByte +
              run * sizeof(float);
  }

  __device__ __forceinline__ void operator()(std::uint32_t slot, ptx::Barrier& filled, int k,
                                             int blocks) const {
    if (own_block_ < blocks) {
      ptx::load_word(block_.scales_at(slot) + target_, first_ + k * stride_);
      ptx::hold_for_pieces(filled);
    }
    __syncwarp();
  }

 private:
  static constexpr int kRuns = kMaxTileWidth / kScaleRunRows;

  const Block& block_;
  const float* first_;
  std::int64_t stride_;
  int own_block_;
  std::uint32_t target_;
};

/// Brings the four MXFP8 scales of each weight row.
class MxScaleLoader {
 public:
  __device__ __forceinline__ MxScaleLoader(const Block& block, const Task& work)
      : block_(block), work_(work) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const WeightRow row(block, work, run * kScaleRunRows);
      runs_[run] = {row.scales<std::uint8_t>(0), row.source.row_stride * row.source.row_step,
                    row.rows_after};
    }
  }

  __device__ __forceinline__ void operator()(std::uint32_t slot, ptx::Barrier& filled, int k,
                                             int blocks) const {
    if (!work_.has_tile) return;
    std::uint32_t target = block_.scales_at(slot + block_.weight_offset()) + block_.lane * 4;
#pragma unroll 1
    for (const int end = k + blocks; k < end; ++k) {
      // Past the row's end there may be anything, and NaN times zero is NaN.
      const int bytes = smaller(block_.scales[work_.stage].scale_columns - 4 * k, 4);
#pragma unroll
      for (int row = 0; row < kTileRows; row += 32) {
        const Run& run = runs_[row / kScaleRunRows];
        const int in_run = smaller(row % kScaleRunRows + block_.lane, run.last);
        ptx::load_word(target + row * 4, run.first + 4 * k + in_run * run.stride, bytes);
      }
      target += block_.operands(work_).block_bytes / kRingBytesPerScaleByte;
    }
    ptx::hold_for_pieces(filled);
    __syncwarp();
  }

 private:
  static constexpr int kRuns = kTileRows / kScaleRunRows;

  /// Rows of one weight.
  struct Run {
    const std::uint8_t* first;
    std::int64_t stride;
    int last;
  };

  const Block& block_;
  const Task& work_;
  Run runs_[kRuns];
};

struct NoScaleLoader : NoGather {
  __device__ __forceinline__ NoScaleLoader(const Block& /*block*/, const Task& /*work*/) {}
};

template <Precision kPrecision>
using WeightScaleLoader = std::conditional_t<
    kPrecision == Precision::k16Bit, NoScaleLoader,
    std::conditional_t<kPrecision == Precision::kFp8, BlockScaleLoader, MxScaleLoader>>;

/// Brings the scales of FP8 tokens that lie one after another. They are published with the tokens.
class TokenScaleLoader {
 public:
  __device__ __forceinline__ TokenScaleLoader(const Block& block, const Task& work)
      : block_(block), work_(work) {}

  __device__ __forceinline__ void operator()(std::uint32_t slot, ptx::Barrier& filled, int k,
                                             int blocks) const {
    if (block_.precision != Precision::kFp8 || !work_.has_tile) return;
    const TokenScales& scales = block_.scales[work_.stage].input;
    const int bytes = round_up(work_.rows, 8) * static_cast<int>(sizeof(float));
    if (ptx::elect_one()) {
      filled.expect(blocks * bytes);
#pragma unroll 1
      for (int i = 0; i < blocks; ++i) {
        ptx::load_bytes(block_.scales_at(slot + i * block_.operands(work_).block_bytes),
                        scales.data + (k + i) * scales.stride + block_.first_token(work_), bytes,
                        filled);
      }
    }
    __syncwarp();
  }

 private:
  const Block& block_;
  const Task& work_;
};

}  // namespace tilepipe::kernels
