#pragma once

#include "kernels/common/element.cuh"
#include "kernels/hopper/tile.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace tilepipe::kernels::hopper {

TILEPIPE_DEVICE bool has_bias(const WarpTile& tile) {
  const bool has_gate_bias = tile.is_gated && tile.block.parameters.gate_bias.values != nullptr;
  return tile.block.config.has_layers && (has_gate_bias || tile.operands.bias.values != nullptr) &&
         tile.work.is_finisher && tile.is_active;
}

/// The bias of one tile, in one warp's registers. Fetch it before the main loop if that leaves
/// room: it hides the loads. Any alignment and stride will do.
template <typename Element, int kAccumulators>
class TileBias {
 public:
  TILEPIPE_DEVICE TileBias(const WarpTile& tile, Element element)
      : tile_(tile), element_(element) {}

  TILEPIPE_DEVICE void fetch() {
    is_used_ = has_bias(tile_);
    if (!is_used_) return;
    if (tile_.is_swapped) {
      fetch_for_rows();
    } else {
      fetch_for_width();
    }
    __syncwarp();
  }

  TILEPIPE_DEVICE void add_to(ptx::Accumulators& acc) const {
    if (!is_used_) return;
    if (tile_.is_swapped) {
      add_to_rows(acc);
    } else {
      add_along_width(acc);
    }
  }

 private:
  TILEPIPE_DEVICE std::uint16_t load(bool is_gate, int in_tile) const {
    const Bias& bias = is_gate ? tile_.block.parameters.gate_bias : tile_.operands.bias;
    const int column = tile_.first_column() + in_tile;
    const bool exists = bias.values != nullptr && column < tile_.stage.outputs;
    const std::int64_t first =
        tile_.block.config.is_ragged ? tile_.work.weight * bias.expert_stride : 0;
    return exists ? __ldcg(bias.values + first + column * bias.stride) : std::uint16_t{0};
  }

  /// A thread's two rows are two columns, or the gate and the up of one.
  TILEPIPE_DEVICE void fetch_for_rows() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool gated = tile_.is_gated;
      bits_[0][half] = load(gated && (half == 1) == tile_.block.parameters.is_up_first,
                            (gated ? tile_.warp : tile_.warp * 2 + half) * 8 + tile_.lane / 4);
    }
  }

  TILEPIPE_DEVICE void add_to_rows(ptx::Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) acc[i] += element_.widen(bits_[0][i / 2 % 2]);
  }

  /// Each lane holds two adjacent values of every 64.
  TILEPIPE_DEVICE void fetch_for_width() {
    const int gate_columns = tile_.is_gated ? tile_.stage.tile_columns.value : 0;
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      const int place = chunk * kChunkColumns + tile_.lane * 2;
      const bool is_gate = place < gate_columns;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        bits_[chunk][i] = load(is_gate, place + i - (is_gate ? 0 : gate_columns));
    }
  }

  TILEPIPE_DEVICE void add_along_width(ptx::Accumulators& acc) const {
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      if (chunk * kChunkColumns >= tile_.stage.product_width) break;
      const std::uint32_t own = bits_[chunk][0] | std::uint32_t{bits_[chunk][1]} << 16;
#pragma unroll
      for (int fragment = 0; fragment < kChunkFragments; ++fragment) {
        const float2 bias = element_.unpack(__shfl_sync(~0U, own, fragment * 4 + tile_.lane % 4));
        float* target = acc + chunk * kChunkAccumulators + fragment * 4;
        target[0] += bias.x;
        target[1] += bias.y;
        target[2] += bias.x;
        target[3] += bias.y;
      }
    }
  }

  const WarpTile& tile_;
  Element element_;
  bool is_used_ = false;
  std::uint16_t bits_[kMaxChunks][2] = {};
};

}  // namespace tilepipe::kernels::hopper
