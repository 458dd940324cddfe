// Multiplies a run of K. Copies run a ring ahead of ldmatrix, and that 16 of K ahead of mma.
#pragma once

#include "kernels/portable/loader.cuh"
#include "kernels/ptx/mma.cuh"

namespace tilepipe::kernels::portable {

/// A warp's operands for 16 of K.
template <Shape kShape>
struct Fragments {
  static constexpr int kDown = kShape.tokens / 16 / kShape.warps_down();
  static constexpr int kAcross = kShape.warp_width() / 16;

  ptx::Fragment tokens[kDown];
  ptx::Fragment weights[kAcross];

  template <DType kDType>
  TILEPIPE_DEVICE void multiply(Accumulators& acc) const {
#pragma unroll
    for (int across = 0; across < 2 * kAcross; ++across) {
#pragma unroll
      for (int turn = 0; turn < kDown; ++turn) {
        // Back and forth, so that each instruction reuses an operand of the one before.
        const int down = across % 2 == 0 ? turn : kDown - 1 - turn;
        ptx::multiply_add<kDType>(acc[down][across], tokens[down], weights[across / 2], across % 2);
      }
    }
  }
};

/// The rows that a lane names to ldmatrix.
template <Shape kShape, bool kTransposed>
class FragmentReader {
 public:
  TILEPIPE_DEVICE explicit FragmentReader(const Block& block) {
    const unsigned lane = ptx::thread_number() % 32;
    const unsigned warp = ptx::thread_number() / 32;
    const unsigned first_weight = warp / kShape.warps_down() * kShape.warp_width();
    tokens_ = block.buffer_address() + kShape.weight_bytes() +
              swizzled(warp % kShape.warps_down() * 16 + lane % 16, lane / 16, kRowPieces);
    weights_ =
        block.buffer_address() +
        (kTransposed ? swizzled(lane % 16, first_weight / kPieceValues + lane / 16,
                                kShape.width / kPieceValues)
                     : swizzled(first_weight + lane / 16 * 8 + lane % 8, lane / 8 % 2, kRowPieces));
  }

  /// Reads 16 of K, the slot's `slice`th. Moving along a row flips address bits that the swizzle
  /// has flipped too; moving 16 rows down adds a constant.
  TILEPIPE_DEVICE void read(Fragments<kShape>& target, std::uint32_t slot, int slice) const {
    constexpr int kAlong = 16 * kElementBytes;
    constexpr int kDown = 16 * kRowPieces * kPieceBytes;
#pragma unroll
    for (int i = 0; i < Fragments<kShape>::kDown; ++i) {
      ptx::load_matrices((tokens_ ^ slice * kAlong) + slot + i * kShape.warps_down() * kDown,
                         target.tokens[i], false);
    }
#pragma unroll
    for (int i = 0; i < Fragments<kShape>::kAcross; ++i) {
      ptx::load_matrices(kTransposed
                             ? (weights_ ^ i * kAlong) + slot + slice * kShape.width * kAlong
                             : (weights_ ^ slice * kAlong) + slot + i * kDown,
                         target.weights[i], kTransposed);
    }
  }

 private:
  static constexpr int kRowPieces = kBlockK / kPieceValues;

  std::uint32_t tokens_;
  std::uint32_t weights_;
};

/// Takes `steps` slots, of which the loader has begun the first few.
template <Shape kShape, bool kTransposed, DType kDType>
TILEPIPE_DEVICE void run_main_loop(const Block& block, Loader& loader, int steps,
                                   Accumulators& acc) {
  constexpr int kSlices = kBlockK / 16;
  constexpr bool kIsDeep = kShape.width == kDeep.width && kShape.slots == kDeep.slots;
  // Copies disturb the tensor cores least when spread out, but with two slots they are soon needed.
  constexpr int kCopyingSlices = kIsDeep ? kSlices : kShape.slots == 2 ? 1 : 3;
  constexpr std::uint32_t kLastSlot = (kShape.slots - 1) * kShape.slot_bytes();
  static_assert(kLastSlot + kShape.slot_bytes() <=
                kBufferBytes + (kIsDeep ? kDeepSharedBytes - kSharedBytes : 0));

  steps = ptx::uniform_by_reduction(steps);
  const std::uint64_t policy = Tile{block.parameters, block.shared.task}.weight_policy();
  const FragmentReader<kShape, kTransposed> reader(block);
  Fragments<kShape> fragments[2] = {};
  std::uint32_t slot = 0;
  std::uint32_t free_slot = kLastSlot;
#pragma unroll 1
  do {
    // The last slice of the slot before is in registers, so that slot is free after the
    // barrier, and its products cover the first reads of this one.
    ptx::wait_for_copy_groups<kShape.slots - 2>();
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      reader.read(fragments[slice % 2], slot, slice);
      loader.copy_part<kShape, kTransposed, kCopyingSlices>(slice, free_slot, steps >= kShape.slots,
                                                            policy);
      fragments[(slice + 1) % 2].template multiply<kDType>(acc);
    }
    ptx::close_copy_group();
    free_slot = slot;
    slot = slot == kLastSlot ? 0 : slot + kShape.slot_bytes();
  } while (--steps > 0);
  fragments[1].template multiply<kDType>(acc);
}

template <Shape kShape>
TILEPIPE_DEVICE void run_main_loop(const Block& block, bool transposed, Loader& loader, int steps,
                                   Accumulators& acc) {
  if (block.parameters.dtype == DType::kBFloat16) {
    if (transposed) return run_main_loop<kShape, true, DType::kBFloat16>(block, loader, steps, acc);
    return run_main_loop<kShape, false, DType::kBFloat16>(block, loader, steps, acc);
  }
  if (transposed) return run_main_loop<kShape, true, DType::kFloat16>(block, loader, steps, acc);
  run_main_loop<kShape, false, DType::kFloat16>(block, loader, steps, acc);
}

/// Adds K blocks from `k` on to the accumulators, and returns where it stopped: at `k_end`, or
/// before a last block that must not be read in whole pieces, which takes a call of its own.
TILEPIPE_DEVICE int multiply(const Block& block, const Tile& tile, const Pass& pass, int k,
                             int k_end, Accumulators& acc) {
  const Product& product = tile.product();
  const bool transposed = product.transposed;
  const bool has_ragged_rows = transposed && product.outputs % kPieceValues != 0;
  const int whole_blocks = (product.inputs - (has_ragged_rows ? 1 : 0)) / kBlockK;
  if (k < whole_blocks) k_end = smaller(k_end, whole_blocks);

  const Shape shape = pass.shape;
  const int steps = k_end - k;
  __syncthreads();  // The buffer is free.
  Loader loader(block, tile, pass, k, steps);
  if (block.parameters.probe.records != nullptr && k == tile.work.k_begin) {
    ptx::wait_for_copy_groups<0>();
    if (pass.row + pass.column == 0) block.mark(&TaskRecord::first_data_ns);
  }
  if (shape.width == kDeep.width && shape.slots == kDeep.slots) {
    run_main_loop<kDeep>(block, transposed, loader, steps, acc);
  } else if (shape.width == kWide.width) {
    run_main_loop<kWide>(block, transposed, loader, steps, acc);
  } else if (shape.tokens == kSquare.tokens) {
    run_main_loop<kSquare>(block, transposed, loader, steps, acc);
  } else if (shape.tokens == kSomeTokens.tokens) {
    run_main_loop<kSomeTokens>(block, transposed, loader, steps, acc);
  } else {
    run_main_loop<kFewTokens>(block, transposed, loader, steps, acc);
  }
  return k_end;
}

}  // namespace tilepipe::kernels::portable
