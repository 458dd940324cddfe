// A math warp's side of the rings of weights and inputs.
#pragma once

#include "kernels/common/widen.cuh"
#include "kernels/decode/block.cuh"

namespace tilepipe::kernels::decode {

/// The bytes of a slice of a row, in units of 16.
inline constexpr int kSliceUnits = kSliceValues * kElementBytes / 16;
inline constexpr int kBoxSlices = kBoxColumns / kSliceValues;

template <typename Block>
class RingReader {
 public:
  /// `panel` is the warpgroup's.
  TILEPIPE_DEVICE RingReader(const Block& block, int panel) : block_(block), panel_(panel) {}

  /// Only for a task that has steps.
  TILEPIPE_DEVICE void start_task(const DecodeStageSchedule& stage) {
    inputs_.start_task(stage);
    const int box = stage.panels == Panels::kHalves ? panel_ * inputs_.boxes() / 2 : 0;
    first_box_ = ptx::shared_address(block_.shared.boxes[box]);
  }

  TILEPIPE_DEVICE bool is_next_filled() const {
    const auto next = slot_ + 1;
    return __all_sync(~0U, next.has_passed(block_.shared.weights_filled) &
                               next.has_passed(block_.shared.inputs_filled));
  }
  TILEPIPE_DEVICE void wait() const {
    slot_.wait(block_.shared.weights_filled);
    slot_.wait(block_.shared.inputs_filled);
  }
  /// The address of the warpgroup's panel in this step.
  TILEPIPE_DEVICE std::uint32_t weights() const {
    return ptx::shared_address(block_.shared.panels[slot_.place][panel_]);
  }
  TILEPIPE_DEVICE std::uint32_t tokens() const { return first_box_ + inputs_.offset(); }
  /// The descriptors of a slice of that panel, and of the tokens under it.
  TILEPIPE_DEVICE std::uint64_t weight_slice(int slice) const {
    const std::uint32_t first =
        ptx::operand_place(ptx::shared_address(block_.shared.panels[0][panel_]));
    return ptx::operand_descriptor(first + slot_.place * (2 * kPanelBytes / 16) +
                                   slice * kSliceUnits);
  }
  TILEPIPE_DEVICE std::uint64_t token_slice(int slice) const {
    return ptx::operand_descriptor(token_place(slice / kBoxSlices) +
                                   slice % kBoxSlices * kSliceUnits);
  }
  TILEPIPE_DEVICE std::uint32_t token_place(int box) const {
    return ptx::operand_place(first_box_) + (inputs_.offset() >> 4) +
           box * (Block::Shared::kBoxBytes / 16);
  }

  /// Moves on from a step whose matrix instructions have all been committed, and waits for the next
  /// if `has_next`. They have ended if there is none. Otherwise the step is held until the next
  /// call, or until release().
  TILEPIPE_DEVICE void advance(bool has_next) {
    const int left = slot_.place;
    const bool goes_on = is_next_filled() & has_next;
    slot_ = slot_ + 1;
    inputs_.advance();
    ptx::wgmma_wait<1>();
    release();
    held_ = left;
    if (goes_on) [[likely]]
      return;
    // When memory is the limit, holding a spent step while waiting would starve it further.
    ptx::wgmma_wait<0>();
    release();
    if (has_next) wait();
  }
  /// Gives back the step that it has left, unless it has done so.
  TILEPIPE_DEVICE void release() {
    block_.shared.step_released[max(held_, 0)].arrive_if(held_ >= 0 && block_.lane == 0);
    held_ = -1;
  }

  /// Gives back a step that the warp has read by its own loads, and moves on.
  TILEPIPE_DEVICE void leave(bool is_read) {
    block_.shared.step_released[slot_.place].arrive_if(is_read && block_.lane == 0);
    slot_ = slot_ + 1;
    inputs_.advance();
  }
  /// For a warp that has no row of the tile.
  TILEPIPE_DEVICE void pass_over(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait();
      __syncwarp();
      leave(/*is_read=*/true);
    }
  }

 private:
  const Block& block_;
  int panel_;
  typename Block::StepCursor slot_;
  InputRing<typename Block::Shared> inputs_;
  std::uint32_t first_box_ = 0;
  int held_ = -1;
};

}  // namespace tilepipe::kernels::decode
