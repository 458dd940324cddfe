// The way of the quantised loops through the ring. A block costs one branch, because the next one
// is found while the tensor cores run:
//
//   do {
//     wait();
//     do { begin(); /* start multiplying */ look_ahead(); /* end it */ release(); } while
//     (goes_on());
//   } while (!is_done());
#pragma once

#include "kernels/chain/math_task.cuh"
#include "kernels/chain/ring.cuh"

namespace tilepipe::kernels {

template <Form kForm>
class BlockWalk {
 public:
  __device__ __forceinline__ BlockWalk(const Product& product, RingReader& ring)
      : product_(product), ring_(ring), offset_(ring.take(slot_bytes())) {}

  __device__ __forceinline__ void wait() const { ring_.wait_for_next(/*taken=*/1); }

  /// Returns the block's offset in the ring.
  __device__ __forceinline__ std::uint32_t begin() {
    // Gathered tokens were not written by TMA, but wgmma reads as TMA does.
    if constexpr (kForm == Form::kExperts) ptx::fence_shared_for_tma();
    ++done_;
    moves_on_ = (done_ & (product_.slot_depth - 1)) == 0 && !is_done();
    return offset_;
  }

  /// Moves offset() to the next block, if there is one.
  __device__ __forceinline__ void look_ahead() {
    filled_offset_ = offset_;
    const std::uint32_t in_slot = offset_ + product_.block_bytes;
    offset_ = ring_.take_early(slot_bytes(), moves_on_, in_slot);
    goes_on_ = ring_.is_next_filled(/*taken=*/1) && !is_done();
    if (goes_on_) filled_offset_ = offset_;
    __syncwarp();  // Each lane has seen only one of the two barriers.
  }

  __device__ __forceinline__ void release(bool is_read = true) const {
    ring_.release(/*age=*/moves_on_ ? 1 : 0, is_read && (moves_on_ || is_done()));
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t offset() const { return offset_; }
  /// After look_ahead(): the next block's offset if goes_on(), and otherwise the present one's. A
  /// load from it depends on the test of the barrier. Any other load can overtake that test.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t filled_offset() const {
    return filled_offset_;
  }
  /// There is another block, and its data has come.
  [[nodiscard]] __device__ __forceinline__ bool goes_on() const { return goes_on_; }
  [[nodiscard]] __device__ __forceinline__ bool is_done() const { return done_ >= product_.blocks; }

 private:
  [[nodiscard]] __device__ __forceinline__ std::uint32_t slot_bytes() const {
    return product_.slot_depth * product_.block_bytes;
  }

  const Product& product_;
  RingReader& ring_;
  std::uint32_t offset_;
  std::uint32_t filled_offset_ = 0;
  int done_ = 0;
  bool moves_on_ = false;  ///< The next block lies in another slot.
  bool goes_on_ = false;
};

}  // namespace tilepipe::kernels
