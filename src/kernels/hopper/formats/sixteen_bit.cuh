// BF16 or FP16 tokens and weights, which wgmma reads from the ring as they are.
#pragma once

#include <variant>

#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

template <DType kDType, bool kGathers, int kWidth, bool kTransposed>
TILEPIPE_DEVICE void multiply_as(const Product& product, RingReader& ring, ptx::Accumulators& acc) {
  constexpr int kStepK = 16;
  constexpr int kRowsStep = kStepK * kElementBytes / 16;
  constexpr int kWideStep = kTransposed ? kStepK * kBlockRowBytes / 16 : kRowsStep;

  std::uint32_t keep = product.keep;
  bool holds_previous = false;
  int left = product.blocks;
  ptx::pin(acc);
#pragma unroll 1
  for (;;) {
    std::uint32_t place = ring.take(product.slot_depth * product.block_bytes) / 16;
    // Gathered tokens were not written by TMA, but wgmma reads as TMA does.
    if constexpr (kGathers) ptx::fence_shared_for_tma();
    int blocks = smaller(left, product.slot_depth);
    left -= blocks;
#pragma unroll 1
    do {
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kBlockK / kStepK; ++step) {
        ptx::wgmma<kDType, kWidth, kTransposed>(
            acc, ptx::operand_descriptor(product.rows_place + place + step * kRowsStep),
            ptx::operand_descriptor(product.wide_place + place + step * kWideStep),
            step > 0 ? 1 : keep);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      ring.release(/*age=*/1, holds_previous);
      holds_previous = false;

      keep = 1;
      place += product.block_bytes / 16;
    } while (--blocks > 0);
    if (left == 0) break;
    holds_previous = ring.is_next_filled();
    if (!holds_previous) {
      // When memory is the limit, holding a spent slot while waiting would starve it further.
      ptx::wgmma_wait<0>();
      ring.release();
      ring.wait_for_next();
    }
  }
  ptx::wgmma_wait<0>();
  ptx::pin(acc);
}

template <DType kDType>
struct SixteenBitFormat : FormatDefaults<MainLoop::k16Bit> {
  template <int kStages>
  using Operands = std::monostate;
  static constexpr bool kOverwrites = true;
  static constexpr bool kFusesEpilogue = true;
  static constexpr bool serves(DType dtype) { return dtype == kDType; }

  TILEPIPE_DEVICE explicit SixteenBitFormat(std::monostate) {}
  TILEPIPE_DEVICE FixedElement<kDType> element() const { return {}; }

  template <KernelConfig kConfig>
  TILEPIPE_DEVICE void multiply(const WarpTile& tile, const Product& product, RingReader& ring,
                                ptx::Accumulators& acc) const {
    // The wait follows the switch, so that the loop's code is fetched while the data is on its way.
    if (product.is_transposed) {
      with_width<kBlockK>(tile.stage.product_width, [&](auto width) {
        ring.wait_for_next();
        multiply_as<kDType, kConfig.gathers, width.value, true>(product, ring, acc);
      });
    } else {
      constexpr int kStep = kConfig.is_ragged ? kChunkColumns : kTokenWidthStep;
      with_width<kStep>(tile.stage.product_width, [&](auto width) {
        ring.wait_for_next();
        multiply_as<kDType, kConfig.gathers, width.value, false>(product, ring, acc);
      });
    }
    ring.release();
  }
};
static_assert(WeightFormat<SixteenBitFormat<DType::kBFloat16>>);

}  // namespace tilepipe::kernels::hopper
