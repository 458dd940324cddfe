// How the quantised loops walk through the ring. A block costs one branch, because the next one
// is found while the tensor cores run.
#pragma once

#include "kernels/hopper/ring.cuh"

namespace tilepipe::kernels::hopper {

template <bool kGathers>
class BlockWalk {
 public:
  TILEPIPE_DEVICE BlockWalk(const Product& product, RingReader& ring)
      : product_(product), ring_(ring), offset_(ring.take(slot_bytes())) {}

  /// Calls `step(offset)` for each block. That must start multiplying, call look_ahead(), end it,
  /// and call release().
  TILEPIPE_DEVICE void run(auto step) {
#pragma unroll 1
    do {
      ring_.wait_for_next(/*taken=*/1);
#pragma unroll 1
      do {
        // Gathered tokens were not written by TMA, but wgmma reads as TMA does.
        if constexpr (kGathers) ptx::fence_shared_for_tma();
        ++done_;
        moves_on_ = (done_ & (product_.slot_depth - 1)) == 0 && !is_done();
        step(offset_);
      } while (goes_on_);
    } while (!is_done());
  }

  /// Moves on to the next block, if there is one.
  TILEPIPE_DEVICE void look_ahead() {
    const std::uint32_t in_slot = offset_ + product_.block_bytes;
    offset_ = ring_.take_early(slot_bytes(), moves_on_, in_slot);
    goes_on_ = ring_.is_next_filled(/*taken=*/1) && !is_done();
    __syncwarp();  // Each lane has seen only one of the two barriers.
  }

  TILEPIPE_DEVICE void release(bool is_read = true) const {
    ring_.release(/*age=*/moves_on_ ? 1 : 0, is_read && (moves_on_ || is_done()));
  }

 private:
  TILEPIPE_DEVICE bool is_done() const {
    return done_ >= product_.blocks;
  }
  TILEPIPE_DEVICE std::uint32_t slot_bytes() const {
    return product_.slot_depth * product_.block_bytes;
  }

  const Product& product_;
  RingReader& ring_;
  std::uint32_t offset_;
  int done_ = 0;
  bool moves_on_ = false;  ///< The next block lies in another slot.
  bool goes_on_ = false;   ///< There is another block, and its data has come.
};

}  // namespace tilepipe::kernels::hopper
