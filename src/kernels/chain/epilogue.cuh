// Turns a tile's sums into output: addends, activation and gate in FP32, then one rounding.
#pragma once

#include "core/activation.hpp"
#include "kernels/chain/fp8_output.cuh"
#include "kernels/chain/math_task.cuh"
#include "kernels/chain/ring.cuh"
#include "kernels/element.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels {

template <typename Kind>
__device__ __forceinline__ void spoil_if_poisoned(const Block& block, ptx::Sums& sums) {
  if (ptx::uniform(block.shared.poisoned) == 0) return;
#pragma unroll
  for (int i = 0; i < Kind::kSums; ++i) sums[i] = __int_as_float(0x7FFFFFFF);
  ptx::pin<Kind::kSums>(sums);  // Keeps this a branch rather than 128 selects.
}

/// One warp's epilogue. It runs once a tile, mostly from a cold instruction cache, so it branches
/// once, to straight code for its activation. Build it before the main loop if that leaves room.
template <typename Kind>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const MathTask& tile, RingReader& ring, ChunkWriter& writer)
      : tile_(tile),
        element_(tile.block.dtype),
        chunks_(tile.operands.chunks),
        ring_(ring),
        writer_(writer) {
    place_matrices(tile.lane);
  }

  __device__ __forceinline__ void store(ptx::Sums& sums) {
    const int addends = tile_.block.addend_count(tile_.work);
    writer_.begin(tile_, chunks_.count);
    if (!tile_.is_active) return stand_by(addends);
#pragma unroll 1
    for (int addend = 0; addend < addends; ++addend) add_addend(sums);
    // A peer's addend is awaited after the main loop, so it can be the first input to be missed.
    if (tile_.block.is_linked()) spoil_if_poisoned<Kind>(tile_.block, sums);
    if constexpr (kForm == Form::kGroups) {
      store_chunks<Activation::kIdentity, /*kGated=*/false>(sums);
    } else {
      if constexpr (kIsFused) {
        if (!tile_.is_gated) return store_activated</*kGated=*/false>(sums);
      } else if (is_plain()) {
        return store_chunks<Activation::kIdentity, /*kGated=*/false>(sums);
      }
      if (tile_.is_gated) {
        separate_gate_from_up(sums);
        if (kForm == Form::kExperts && tile_.block.experts->has_clamp) clamp_gate_and_up(sums);
      }
      if constexpr (kIsFused) {
        store_activated</*kGated=*/true>(sums);
      } else {
        store_in_steps(sums);
      }
    }
  }

 private:
  static constexpr Form kForm = Kind::kForm;
  /// Each activation has its own copy of the stores, and a chunk leaves as soon as it is activated.
  static constexpr bool kIsFused = Kind::kPrecision == Precision::k16Bit;
  static constexpr int kUpHalf = Kind::kSums / 2;  ///< Where a gated tile's up sums are moved to.
  static constexpr int kWidthStep =
      kForm == Form::kChain && kIsFused ? kTileWidthStep : 2 * kChunkColumns;  ///< With a gate.
  /// A chunk moves in four parts of four 8 x 8 matrices.
  static constexpr int kParts = 4;

  /// For a warp whose rows hold no token.
  __device__ __forceinline__ void stand_by(int addends) {
    ring_.pass_over(addends * chunks_.count, addend_slot_bytes(chunks_));
    if (!tile_.has_part) return;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_.count; ++chunk) {
      writer_.acquire();
      writer_.hand_over();
    }
  }

  /// Works out which 16 bytes of a chunk this lane addresses in each part.
  __device__ __forceinline__ void place_matrices(int lane) {
    const int warp = tile_.warp % 4;
    const auto swizzled = [&](int row, int group) {
      return row * kBlockRowBytes + (group ^ lane % 8) * 16;
    };
    if (tile_.is_swapped) {
      // Rows are tokens. With a gate they are half as wide, and dense.
      const bool gated = tile_.is_gated;
      const int first = gated ? (lane * 4 + warp) * 16
                              : swizzled(lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        tail_offsets_[part] = offsets_[part] = first + part * (kChunkBytes / kParts);
      }
      return;
    }
    // A narrower chunk is dense. Its missing groups go to the buffer's end, which it never reaches.
    const int tail_groups = tile_.stage.tile_columns.value % kChunkColumns / 8;
    const int row = warp * kWarpRows + lane % 16;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int group = part * 2 + lane / 16;
      offsets_[part] = swizzled(row, group);
      tail_offsets_[part] =
          group < tail_groups ? (row * tail_groups + group) * 16 : kChunkBytes - 16 * (lane + 1);
    }
  }

  template <bool kUpFirst>
  __device__ __forceinline__ static void separate_rows(ptx::Sums& sums) {
    ptx::Sums separated;
#pragma unroll
    for (int i = 0; i < 2 * kUpHalf; ++i) {
      const bool is_up = (i / 2 % 2 == 0) == kUpFirst;
      separated[(is_up ? kUpHalf : 0) + i / 4 * 2 + i % 2] = sums[i];
    }
#pragma unroll
    for (int i = 0; i < 2 * kUpHalf; ++i) sums[i] = separated[i];
    ptx::pin<Kind::kSums>(sums);
  }

  /// Moves the gate's sums to the front and each up sum to kUpHalf past its gate sum.
  __device__ __forceinline__ void separate_gate_from_up(ptx::Sums& sums) const {
    if (tile_.is_swapped) {
      if (kIsFused && tile_.block.parameters.is_up_first) {
        separate_rows<true>(sums);
      } else {
        separate_rows<false>(sums);
      }
      return;
    }
    with_width<kWidthStep, kWidthStep, 2 * Kind::kSums>(tile_.stage.product_width, [&](auto width) {
      constexpr int kHalf = width.value / 4;
#pragma unroll
      for (int i = kHalf - 1; i >= 0; --i) sums[kUpHalf + i] = sums[kHalf + i];
      ptx::pin<Kind::kSums>(sums);
    });
  }

  __device__ __forceinline__ void clamp_gate_and_up(ptx::Sums& sums) const {
    const ExpertOperands& experts = *tile_.block.experts;
#pragma unroll
    for (int i = 0; i < kUpHalf; ++i)
      apply(experts.clamp, experts.inverse_alpha, sums[i], sums[kUpHalf + i]);
    ptx::pin<Kind::kSums>(sums);
  }

  /// Calls `action` with the activation as a compile-time constant, the commonest first.
  template <typename Action>
  __device__ __forceinline__ void with_activation(Action action) const {
    const Activation activation = tile_.operands.activation;
    if (activation == Activation::kIdentity) return action(Constant<Activation::kIdentity>{});
    if (activation == Activation::kSilu) return action(Constant<Activation::kSilu>{});
    if (activation == Activation::kGeluTanh) return action(Constant<Activation::kGeluTanh>{});
    if (activation == Activation::kRelu) return action(Constant<Activation::kRelu>{});
    if (activation == Activation::kRelu2) return action(Constant<Activation::kRelu2>{});
    action(Constant<Activation::kGelu>{});
  }

  template <bool kGated>
  __device__ __forceinline__ void store_activated(ptx::Sums& sums) {
    with_activation([&](auto activation) { store_chunks<activation.value, kGated>(sums); });
  }

  /// As a chain's last layer is.
  [[nodiscard]] __device__ __forceinline__ bool is_plain() const {
    return !tile_.is_gated && tile_.operands.activation == Activation::kIdentity &&
           !tile_.block.quantizes_output(tile_.work);
  }

  /// An FP8 chunk needs all of its values before any can leave, so half of the sums are activated
  /// at a time.
  __device__ __forceinline__ void store_in_steps(ptx::Sums& sums) {
    const bool quantizes = tile_.block.quantizes_output(tile_.work);
#pragma unroll 1
    for (int chunk = 0;;) {
      float values[kUpHalf];
      with_activation([&](auto activation) {
        ptx::pin<kUpHalf>(sums);  // As in store_chunks().
#pragma unroll
        for (int i = 0; i < kUpHalf; ++i) values[i] = activate<activation.value>(sums[i]);
      });
      if (tile_.is_gated) {
#pragma unroll
        for (int i = 0; i < kUpHalf; ++i) values[i] *= sums[kUpHalf + i];
        ptx::pin<kUpHalf>(values);
      }
      if (quantizes) {
        write_fp8_chunk(tile_, writer_, chunk++, values);
      } else {
        place_matrices(ptx::fresh_lane());  // Keeping them through the loop would take registers.
        write_chunk(values, chunk++ < chunks_.whole_count);
        if (kUpHalf > kChunkSums && chunk < chunks_.count)
          write_chunk(values + kChunkSums, chunk++ < chunks_.whole_count);
      }
      if (chunk == chunks_.count) return;
#pragma unroll
      for (int i = 0; i < kUpHalf; ++i) sums[i] = sums[kUpHalf + i];
    }
  }

  template <Activation kActivation, bool kGated>
  __device__ __forceinline__ void store_chunks(ptx::Sums& sums) {
    ptx::pin<Kind::kSums>(
        sums);  // Or what the activations share is computed ahead of the branch, and spills.
    constexpr int kChunks = kGated ? kMaxChunks / 2 : kMaxChunks;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk > 0 && chunk >= chunks_.count) break;
      float values[kChunkSums];
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) {
        values[i] = activate<kActivation>(sums[chunk * kChunkSums + i]);
        if constexpr (kGated) values[i] *= sums[kUpHalf + chunk * kChunkSums + i];
      }
      write_chunk(values, chunk < chunks_.whole_count);
    }
  }

  __device__ __forceinline__ void add_addend(ptx::Sums& sums) {
#pragma unroll
    for (int chunk = 0; chunk < Kind::kSums / kChunkSums; ++chunk) {
      if (chunk > 0 && chunk >= chunks_.count) break;
      add_chunk(sums + chunk * kChunkSums);
    }
  }

  __device__ __forceinline__ void add_chunk(float* values) {
    if (!tile_.is_rehearsal) ring_.wait_for_next();
    const std::uint32_t slot = ptx::shared_address(tile_.block.shared.ring) +
                               ring_.take(addend_slot_bytes(chunks_)) +
                               tile_.warp / 4 * chunks_.bytes;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      std::uint32_t pairs[4];
      ptx::load_matrices(slot + offsets_[part], pairs, tile_.is_swapped);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 addend = element_.unpack(pairs[i]);
        values[part * 8 + 2 * i] += addend.x;
        values[part * 8 + 2 * i + 1] += addend.y;
      }
    }
    ring_.release_after_reading(!tile_.is_rehearsal);
  }

  __device__ __forceinline__ void write_chunk(const float* values, bool is_whole) {
    std::uint32_t pairs[kParts][4];
#pragma unroll
    for (int i = 0; i < kChunkSums / 2; ++i) {
      pairs[i / 4][i % 4] = element_.pack(values[2 * i], values[2 * i + 1]);
    }
    const std::uint32_t buffer = writer_.acquire();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      ptx::store_matrices(
          buffer + (is_whole || kForm != Form::kChain ? offsets_[part] : tail_offsets_[part]),
          pairs[part], tile_.is_swapped);
    }
    ptx::fence_shared_for_tma();  // In each writing thread, before the barrier.
    writer_.hand_over(!tile_.is_rehearsal);
  }

  const MathTask& tile_;
  typename Kind::Element element_;
  const Chunks& chunks_;
  RingReader& ring_;
  ChunkWriter& writer_;
  int offsets_[kParts];
  int tail_offsets_[kParts];
};

}  // namespace tilepipe::kernels
