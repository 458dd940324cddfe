// The 16-bit matrices that a chain's last stage adds to its accumulators: the residual, or the
// results of peers. They come through the ring a chunk at a time.
#pragma once

#include "kernels/hopper/chunks.cuh"
#include "kernels/hopper/policies.cuh"

namespace tilepipe::kernels::hopper {

struct Addends {
  static TILEPIPE_DEVICE int count(const Tile& tile) {
    const Block& block = tile.block;
    const bool is_last = tile.work.stage + 1 == block.schedule().stage_count;
    return !block.config.is_ragged && tile.work.is_finisher && is_last
               ? block.parameters.addend_count
               : 0;
  }
  static TILEPIPE_DEVICE int slots(const Tile& tile) {
    return count(tile) * tile.operands.chunks.count;
  }
  static TILEPIPE_DEVICE int slot_bytes(const Tile& tile) { return 2 * tile.operands.chunks.bytes; }

  /// One addend.
  static TILEPIPE_DEVICE void load(const Tile& tile, RingWriter<kInputSide>& ring,
                                   const CUtensorMap& map, std::uint64_t policy) {
    const Chunks& chunks = tile.operands.chunks;
    const int warpgroups = tile.warpgroups();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks.count; ++chunk) {
      const auto load_chunks = [&](std::uint32_t target, ptx::Barrier& filled) {
#pragma unroll 1
        for (int i = 0; i < warpgroups; ++i)
          ptx::load_box(target + i * chunks.bytes, tile.chunk_box(map, i, chunk), filled, policy);
      };
      ring.fill(slot_bytes(tile), warpgroups * chunks.bytes, load_chunks);
    }
  }

  /// Adds the next slot to one chunk's accumulators.
  static TILEPIPE_DEVICE void add(const WarpTile& tile, RingReader& ring, const ChunkLayout& layout,
                                  const auto& element, float* values) {
    if (!tile.is_warm_up) ring.wait_for_next();
    const std::uint32_t slot = ptx::shared_address(tile.block.shared.ring) +
                               ring.take(slot_bytes(tile)) +
                               tile.warp / 4 * tile.operands.chunks.bytes;
#pragma unroll
    for (int part = 0; part < ChunkLayout::kParts; ++part) {
      std::uint32_t pairs[4];
      ptx::load_matrices(slot + layout.offsets[part], pairs, tile.is_swapped);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 addend = element.unpack(pairs[i]);
        values[part * 8 + 2 * i] += addend.x;
        values[part * 8 + 2 * i + 1] += addend.y;
      }
    }
    ring.release_after_reading(!tile.is_warm_up);
  }
};
static_assert(Reduction<Addends>);

}  // namespace tilepipe::kernels::hopper
