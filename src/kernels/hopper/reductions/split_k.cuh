// How the pieces of a split K hand their FP32 partials to the finisher. They keep their register
// order in memory, so both the store and the finisher's read are dense.
#pragma once

#include "kernels/hopper/chunks.cuh"
#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

struct SplitK {
  static TILEPIPE_DEVICE int slots(const Tile& tile) {
    return tile.work.is_finisher ? tile.work.split * slots_per_piece(tile) : 0;
  }
  /// A slot holds 64 of the product's width.
  static TILEPIPE_DEVICE int slot_bytes(const Tile& tile) {
    return tile.block.schedule().partial_rows * kChunkColumns * static_cast<int>(sizeof(float));
  }

  /// `await(flags, needed)` is the input loader's.
  static TILEPIPE_DEVICE void load(const Tile& tile, RingWriter<kInputSide>& ring, auto await) {
    const Task& work = tile.work;
    if (!work.is_finisher || work.split <= 0) return;
    const Schedule& schedule = tile.block.schedule();
    const int step = slot_bytes(tile);
    const int piece_bytes = step / kChunkColumns * tile.stage.product_width;
    FlagRange flags = addend_flags(schedule, work);
    const int first_flag = flags.begin;
#pragma unroll 1
    for (int split = 0; split < work.split; ++split) {
      await(flags, smaller(first_flag + split + 1, flags.end));
      const float* piece = tile.block.parameters.partials + partial_offset(schedule, work, split);
#pragma unroll 1
      for (int done = 0; done < piece_bytes; done += step) {
        const int bytes = work.has_tile ? smaller(piece_bytes - done, step) : 0;
        ring.fill(step, bytes, [&](std::uint32_t target, ptx::Barrier& filled) {
          ptx::load_bytes(target, piece + done / sizeof(float), bytes, filled);
        });
      }
    }
  }

  /// For a piece that is not the finisher. Accumulator `i ^ kFlip` takes place `i` in memory.
  template <int kAccumulators, int kFlip>
  static TILEPIPE_DEVICE void store(const WarpTile& tile, ChunkWriter& chunks,
                                    const ptx::Accumulators& acc) {
    chunks.begin(tile, 1);
    if (!tile.has_part) return;
    if (tile.is_active) {
      float* piece = tile.block.parameters.partials +
                     partial_offset(tile.block.schedule(), tile.work, tile.work.split);
      float4* target = reinterpret_cast<float4*>(piece) + tile.warp * 32 + tile.lane;
      const int stride = fragment_stride(tile);
      const int fragments = tile.stage.product_width / 8;
#pragma unroll
      for (int fragment = 0; fragment < kAccumulators / 4; ++fragment) {
        if (fragment % kChunkFragments == 0 && fragment >= fragments) break;
        const float* source = acc + fragment * 4;
        if (fragment < fragments)
          __stcg(target + fragment * stride,
                 {source[kFlip], source[1 ^ kFlip], source[2 ^ kFlip], source[3 ^ kFlip]});
      }
    }
    chunks.acquire();  // An empty chunk tells the store warp to publish.
    chunks.hand_over();
  }

  /// In the order of the pieces, so the result does not depend on timing.
  template <int kAccumulators, int kFlip>
  static TILEPIPE_DEVICE void add(const WarpTile& tile, RingReader& ring, ptx::Accumulators& acc) {
    const int chunks = slots_per_piece(tile);
    const int bytes = slot_bytes(tile);
    if (!tile.is_active) return ring.pass_over(tile.work.split * chunks, bytes);
    const int stride = fragment_stride(tile);
#pragma unroll 1
    for (int split = 0; split < tile.work.split; ++split) {
#pragma unroll
      for (int chunk = 0; chunk < kAccumulators / kChunkAccumulators; ++chunk) {
        if (chunk >= chunks) break;
        if (!tile.is_warm_up) ring.wait_for_next();
        const auto* source =
            reinterpret_cast<const float4*>(tile.block.shared.ring + ring.take(bytes)) +
            tile.warp * 32 + tile.lane;
#pragma unroll
        for (int fragment = 0; fragment < kChunkFragments; ++fragment) {
          const float4 addend = source[fragment * stride];
          float* target = acc + chunk * kChunkAccumulators + fragment * 4;
          target[kFlip] += addend.x;
          target[1 ^ kFlip] += addend.y;
          target[2 ^ kFlip] += addend.z;
          target[3 ^ kFlip] += addend.w;
        }
        ring.release_after_reading(!tile.is_warm_up);
      }
    }
  }

 private:
  static TILEPIPE_DEVICE int slots_per_piece(const Tile& tile) {
    return ceil_div(tile.stage.product_width, kChunkColumns);
  }
  /// In float4s: one for each thread of the active warps.
  static TILEPIPE_DEVICE int fragment_stride(const Tile& tile) {
    return tile.block.schedule().partial_rows / kWarpRows * 32;
  }
};
static_assert(Reduction<SplitK>);

}  // namespace tilepipe::kernels::hopper
