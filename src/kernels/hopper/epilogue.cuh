// Turns a tile's accumulators into output: addends, activation and gate in FP32, then one rounding.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/hopper/reductions/addends.cuh"

namespace tilepipe::kernels::hopper {

template <int kAccumulators>
TILEPIPE_DEVICE void spoil_if_poisoned(const Block& block, ptx::Accumulators& acc) {
  if (ptx::uniform(block.shared.poisoned) == 0) return;
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) acc[i] = poison();
  ptx::pin<kAccumulators>(acc);  // Keeps this a branch rather than 128 selects.
}

/// One warp's epilogue. It runs once a tile, mostly from a cold instruction cache, so it branches
/// once, to straight code for its activation. Build it before the main loop if that leaves room.
template <typename Kernel>
class Epilogue {
 public:
  TILEPIPE_DEVICE Epilogue(const Kernel& kernel, const WarpTile& tile, RingReader& ring,
                           ChunkWriter& writer)
      : kernel_(kernel),
        tile_(tile),
        chunks_(tile.operands.chunks),
        ring_(ring),
        writer_(writer),
        layout_(tile, tile.lane) {}

  TILEPIPE_DEVICE void store(ptx::Accumulators& acc) {
    const int addends = Addends::count(tile_);
    writer_.begin(tile_, chunks_.count);
    if (!tile_.is_active) return stand_by();
#pragma unroll 1
    for (int addend = 0; addend < addends; ++addend) add_addend(acc);
    // A peer's addend is awaited after the main loop, so it can be the first input to be missed.
    if (kernel_.operation.has_peers()) spoil_if_poisoned<kAccumulators>(tile_.block, acc);
    if constexpr (!kConfig.has_layers) {
      store_chunks<Activation::kIdentity, /*kGated=*/false>(acc);
    } else {
      if constexpr (kIsFused) {
        if (!tile_.is_gated) return store_activated</*kGated=*/false>(acc);
      } else if (is_plain()) {
        return store_chunks<Activation::kIdentity, /*kGated=*/false>(acc);
      }
      if (tile_.is_gated) {
        separate_gate_from_up(acc);
        if constexpr (Kernel::Operation::kClamps) clamp(acc);
      }
      if constexpr (kIsFused) {
        store_activated</*kGated=*/true>(acc);
      } else {
        store_in_steps(acc);
      }
    }
  }

 private:
  static constexpr KernelConfig kConfig = Kernel::kConfig;
  static constexpr bool kIsFused = Kernel::Format::kFusesEpilogue;
  static constexpr int kAccumulators = Kernel::Format::kAccumulators;
  static constexpr int kUpHalf = kAccumulators / 2;  ///< Where up values are moved to.
  static constexpr int kWidthStep =
      !kConfig.is_ragged && kIsFused ? kTileWidthStep : 2 * kChunkColumns;  ///< With a gate.

  /// For a warp whose rows hold no token.
  TILEPIPE_DEVICE void stand_by() {
    ring_.pass_over(Addends::slots(tile_), Addends::slot_bytes(tile_));
    if (!tile_.has_part) return;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_.count; ++chunk) {
      writer_.acquire();
      writer_.hand_over();
    }
  }

  template <bool kUpFirst>
  static TILEPIPE_DEVICE void separate_rows(ptx::Accumulators& acc) {
    ptx::Accumulators separated;
#pragma unroll
    for (int i = 0; i < 2 * kUpHalf; ++i) {
      const bool is_up = (i / 2 % 2 == 0) == kUpFirst;
      separated[(is_up ? kUpHalf : 0) + i / 4 * 2 + i % 2] = acc[i];
    }
#pragma unroll
    for (int i = 0; i < 2 * kUpHalf; ++i) acc[i] = separated[i];
    ptx::pin<kAccumulators>(acc);
  }

  /// Moves the gate's values to the front, and each up value to kUpHalf past its gate.
  TILEPIPE_DEVICE void separate_gate_from_up(ptx::Accumulators& acc) const {
    // This is `is_swapped`, in a form that makes nvcc assign the registers for the other branch. If
    // it assigns them for this one, every width there moves all of the accumulators.
    if (kConfig.swapping == Swapping::kOptional
            ? tile_.operands.weight_layout == WeightLayout::kInterleaved
            : tile_.is_swapped) {
      if (kIsFused && tile_.block.parameters.is_up_first) {
        separate_rows<true>(acc);
      } else {
        separate_rows<false>(acc);
      }
      return;
    }
    const auto move_up = [&](auto width) {
      constexpr int kHalf = width.value / 4;
#pragma unroll
      for (int i = kHalf - 1; i >= 0; --i) acc[kUpHalf + i] = acc[kHalf + i];
      ptx::pin<kAccumulators>(acc);
    };
    with_width<kWidthStep, kWidthStep, 2 * kAccumulators>(tile_.stage.product_width, move_up);
  }

  TILEPIPE_DEVICE void clamp(ptx::Accumulators& acc) const {
    const ClampSteps& steps = tile_.block.parameters.clamp;
    if (!steps.is_needed) return;
#pragma unroll
    for (int i = 0; i < kUpHalf; ++i) steps.apply(acc[i], acc[kUpHalf + i]);
    ptx::pin<2 * kUpHalf>(acc);
  }

  template <bool kGated>
  TILEPIPE_DEVICE void store_activated(ptx::Accumulators& acc) {
    with_activation(tile_.operands.activation,
                    [&](auto activation) { store_chunks<activation.value, kGated>(acc); });
  }

  TILEPIPE_DEVICE bool quantizes_output() const {
    return kConfig.quantizes_activations && tile_.stage.quantizes_output;
  }

  /// As a chain's last layer is.
  TILEPIPE_DEVICE bool is_plain() const {
    return !tile_.is_gated && tile_.operands.activation == Activation::kIdentity &&
           !quantizes_output();
  }

  /// A quantised chunk needs all of its values before any can leave, so half of the accumulators
  /// are activated at a time.
  TILEPIPE_DEVICE void store_in_steps(ptx::Accumulators& acc) {
    const bool quantizes = quantizes_output();
#pragma unroll 1
    for (int chunk = 0;;) {
      float values[kUpHalf];
      with_activation(tile_.operands.activation, [&](auto activation) {
        ptx::pin<kUpHalf>(acc);  // As in store_chunks().
#pragma unroll
        for (int i = 0; i < kUpHalf; ++i) values[i] = activate<activation.value>(acc[i]);
      });
      if (tile_.is_gated) {
#pragma unroll
        for (int i = 0; i < kUpHalf; ++i) values[i] *= acc[kUpHalf + i];
        ptx::pin<kUpHalf>(values);
      }
      if (quantizes) {
        if constexpr (kConfig.quantizes_activations) {
          kernel_.format.write_quantized_chunk(
              tile_, writer_, chunk++, values, [&](const auto&... arguments) {
                kernel_.operation.for_each_reader(tile_, arguments...);
              });
        }
      } else {
        layout_ = {tile_, ptx::fresh_lane()};  // Keeping it through the loop would take registers.
        write_chunk(values, chunk++ < chunks_.whole_count);
        if (kUpHalf > kChunkAccumulators && chunk < chunks_.count)
          write_chunk(values + kChunkAccumulators, chunk++ < chunks_.whole_count);
      }
      if (chunk == chunks_.count) return;
#pragma unroll
      for (int i = 0; i < kUpHalf; ++i) acc[i] = acc[kUpHalf + i];
    }
  }

  template <Activation kActivation, bool kGated>
  TILEPIPE_DEVICE void store_chunks(ptx::Accumulators& acc) {
    // Or what the activations share is computed ahead of the branch, and spills.
    ptx::pin<kAccumulators>(acc);
    constexpr int kChunks = kGated ? kMaxChunks / 2 : kMaxChunks;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk > 0 && chunk >= chunks_.count) break;
      float values[kChunkAccumulators];
#pragma unroll
      for (int i = 0; i < kChunkAccumulators; ++i) {
        values[i] = activate<kActivation>(acc[chunk * kChunkAccumulators + i]);
        if constexpr (kGated) values[i] *= acc[kUpHalf + chunk * kChunkAccumulators + i];
      }
      write_chunk(values, chunk < chunks_.whole_count);
    }
  }

  TILEPIPE_DEVICE void add_addend(ptx::Accumulators& acc) {
#pragma unroll
    for (int chunk = 0; chunk < kAccumulators / kChunkAccumulators; ++chunk) {
      if (chunk > 0 && chunk >= chunks_.count) break;
      Addends::add(tile_, ring_, layout_, kernel_.format.element(),
                   acc + chunk * kChunkAccumulators);
    }
  }

  TILEPIPE_DEVICE void write_chunk(const float* values, bool is_whole) {
    std::uint32_t pairs[ChunkLayout::kParts][4];
#pragma unroll
    for (int i = 0; i < kChunkAccumulators / 2; ++i) {
      pairs[i / 4][i % 4] = kernel_.format.element().pack(values[2 * i], values[2 * i + 1]);
    }
    const std::uint32_t buffer = writer_.acquire();
#pragma unroll
    for (int part = 0; part < ChunkLayout::kParts; ++part) {
      ptx::store_matrices(buffer + (is_whole || kConfig.is_ragged ? layout_.offsets[part]
                                                                  : layout_.tail_offsets[part]),
                          pairs[part], tile_.is_swapped);
    }
    ptx::fence_shared_for_tma();  // In each writing thread, before the barrier.
    writer_.hand_over(!tile_.is_warm_up);
  }

  const Kernel& kernel_;
  const WarpTile& tile_;
  const Chunks& chunks_;
  RingReader& ring_;
  ChunkWriter& writer_;
  ChunkLayout layout_;
};

}  // namespace tilepipe::kernels::hopper
