// What the two main loops for FP8 weights share. Both widen the weights exactly in registers, so no
// activation is rounded to FP8, and put their scales on the FP32 product.
#pragma once

#include "core/scales.hpp"
#include "kernels/decode/ring_reader.cuh"

namespace tilepipe::kernels::decode {

/// The scales of a thread's two rows. The four lanes that share those rows each fetch another
/// step's, four to eight steps ahead.
template <typename Block>
class ScaleFetcher {
 public:
  /// `warp` is among the math warps.
  TILEPIPE_DEVICE ScaleFetcher(const Block& block, const Task& work, int warp)
      : block_(block), work_(work) {
    const DecodeStageSchedule& stage = block.schedule().stages[work.stage];
    const bool is_gate = stage.panels == Panels::kGateAndUp && warp < 4;
    const RowOperands& source =
        is_gate ? block.gate(work).rows : block.parameters.stages[work.stage].rows;
    int first_row = 0;
    int row_step = 1;
    if constexpr (Block::kHasExperts) {
      if (stage.stacking != Stacking::kNone) {
        const StackOperands& stack =
            stage.stacking == Stacking::kOutputs ? block.experts().up : block.experts().down;
        first_row = is_gate ? stack.gate_row : stack.up_row;
        row_step = stack.row_step;
        expert_bytes_ = stack.scale_bytes;
      }
    }
    const int panel = warp / 4;
    const int row = work.column_tile * stage.tile_columns + warp % 4 * kWarpRows + block.lane / 4 +
                    (stage.panels == Panels::kRows ? panel * stage.panel_rows : 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int stored =
          (first_row + min(row + 8 * i, stage.outputs - 1) * row_step) >> source.scale_row_shift;
      rows_[i] = source.scales + stored * source.scale_row_bytes;
    }
    is_mx_ = source.scale_type == ScaleType::kE8M0;
    block_bytes_ = source.scale_block_bytes;
    panel_column_ = panel * (stage.step_columns() - stage.block_k);
    last_column_ = stage.inputs - 1;
    fetch(0);
  }

  TILEPIPE_DEVICE bool vary_along_k() const {
    return block_bytes_ != 0 || block_.stacking(work_) == Stacking::kInputs;
  }
  TILEPIPE_DEVICE void for_each_step(int steps, auto run_step) {
#pragma unroll 1
    for (int step = 0; step < steps;) {
      held_ = fetched_;
      const int end = vary_along_k() ? min(step + kSteps, steps) : steps;
      if (end < steps) fetch(end);
#pragma unroll 1
      do {
        run_step(step);
      } while (++step < end);
    }
  }
  TILEPIPE_DEVICE uint2 words(int step) const {
    return {__shfl_sync(~0U, held_.x, step, kSteps), __shfl_sync(~0U, held_.y, step, kSteps)};
  }

 private:
  static constexpr int kSteps = 4;

  TILEPIPE_DEVICE void fetch(int first_step) {
    const StepPlace place =
        block_.place_of(work_, min(first_step + block_.lane % kSteps, work_.k_end - 1));
    const unsigned column = min(place.column + panel_column_, last_column_ & -kQuantizedBlockK);
    const std::int64_t offset = column / kQuantizedBlockK * block_bytes_ +
                                block_.expert_in(work_, place.slot) * expert_bytes_;
    const auto word = [&](int i) {
      const std::uint8_t* first = rows_[i] + offset;
      if (!is_mx_) return __ldcg(reinterpret_cast<const std::uint32_t*>(first));
      // Columns past the weight's end meet zeros, so its last scale serves for them.
      const auto last = static_cast<int>((last_column_ - column) / fp8::kMxValues);
      std::uint32_t bytes = 0;
#pragma unroll
      for (int byte = 0; byte < 4; ++byte)
        bytes |= std::uint32_t{__ldca(first + min(byte, last) * (block_bytes_ / 4))} << 8 * byte;
      return bytes;
    };
    fetched_ = {word(0), word(1)};
  }

  const Block& block_;
  const Task& work_;
  std::int64_t expert_bytes_ = 0;
  const std::uint8_t* rows_[2];
  std::int64_t block_bytes_;
  int panel_column_;
  int last_column_;
  bool is_mx_;
  uint2 held_{};
  uint2 fetched_{};
};

}  // namespace tilepipe::kernels::decode
