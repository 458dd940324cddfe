// A task's tile, and the passes that cover it. The main loop has few shapes, so a tile of any
// other size takes the next larger one, or several passes.
#pragma once

#include "kernels/portable/block.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace tilepipe::kernels::portable {

struct Shape {
  int tokens;
  int width;  ///< Weight rows: the gate's half, if there is one, and then the other.
  int slots;

  /// A slot of the ring holds one K block of the weights, and then that of the tokens.
  [[nodiscard]] __host__ __device__ constexpr int weight_bytes() const {
    return width * kBlockRowBytes;
  }
  [[nodiscard]] __host__ __device__ constexpr int slot_bytes() const {
    return (width + tokens) * kBlockRowBytes;
  }
  /// Warps take 16 tokens at a time in turn, and each one a run of weight rows.
  [[nodiscard]] __host__ __device__ constexpr int warps_down() const {
    return tokens == 16 ? 1 : 2;
  }
  [[nodiscard]] __host__ __device__ constexpr int warp_width() const {
    return width / kWarps * warps_down();
  }
};

inline constexpr Shape kFewTokens{16, 128, 5};
inline constexpr Shape kSomeTokens{64, 128, 4};
inline constexpr Shape kSquare{128, 128, 3};
inline constexpr Shape kWide{128, 256, 2};
/// Only with kDeepSharedBytes.
inline constexpr Shape kDeep{kWide.tokens, kWide.width, 3};

/// Device code cannot refer to the constants themselves.
template <Shape kShape>
TILEPIPE_DEVICE Shape value_of() {
  return {kShape.tokens, kShape.width, kShape.slots};
}

/// A thread's accumulators: four for each 16 tokens and 8 weight rows of its warp.
using Accumulators = float[4][8][4];

/// Rows and columns of a tile, counted from its first.
struct Pass {
  Shape shape;
  int row;
  int column;
};

/// A view of a task that multiplies. It keeps nothing, so that the main loop has the registers.
struct Tile {
  const Parameters& parameters;
  const Task& work;

  TILEPIPE_DEVICE const StageSchedule& stage() const {
    return parameters.schedule.stages[work.stage];
  }
  TILEPIPE_DEVICE const Product& product() const {
    return parameters
        .products[parameters.operation == OperationKind::kGroups ? work.weight : work.stage];
  }
  TILEPIPE_DEVICE const StageExtras& extras() const { return parameters.extras[work.stage]; }
  TILEPIPE_DEVICE bool is_gated() const { return extras().gate.data != nullptr; }
  TILEPIPE_DEVICE int first_row() const {
    return parameters.operation == OperationKind::kChain
               ? work.row_tile * parameters.schedule.tile_tokens
               : work.first_row;
  }
  TILEPIPE_DEVICE int first_column() const { return work.column_tile * stage().tile_columns.value; }
  TILEPIPE_DEVICE int columns() const {
    return smaller(product().outputs - first_column(), stage().tile_columns.value);
  }

  /// An odd `stagger_slots` leaves the deep ring unused, so that a GPU with much shared memory can
  /// test the ring of one with little.
  TILEPIPE_DEVICE Shape shape() const {
    if (work.rows <= kFewTokens.tokens) return value_of<kFewTokens>();
    if (work.rows <= kSomeTokens.tokens) return value_of<kSomeTokens>();
    if (columns() <= columns_in(kSquare.width)) return value_of<kSquare>();
    const bool is_deep = parameters.has_deep_ring && stage().plan.stagger_slots % 2 == 0;
    return is_deep ? value_of<kDeep>() : value_of<kWide>();
  }
  /// The output columns that so many weight rows make.
  TILEPIPE_DEVICE int columns_in(int width) const { return is_gated() ? width / 2 : width; }

  TILEPIPE_DEVICE std::uint64_t weight_policy() const {
    return ptx::cache_policy(ptx::uniform_by_reduction(stage().plan.stream_weights) != 0);
  }
  /// The gate's matrix or the other one, of the task's expert.
  TILEPIPE_DEVICE Strided weights(bool is_gate) const {
    const ExpertStrides& strides = extras().expert_strides;
    const Strided& first = is_gate ? extras().gate : product().weight;
    return {first.data + work.weight * (is_gate ? strides.gate : strides.weight), first.stride};
  }
  TILEPIPE_DEVICE const std::uint16_t* weight_at(const Strided& matrix, int column, int k) const {
    const bool transposed = product().transposed;
    column += first_column();
    return matrix.data + (transposed ? k : column) * matrix.stride + (transposed ? column : k);
  }

  /// Starts DRAM on the weights from K block `k` on, as far as the plan's window reaches. It keeps
  /// DRAM busy while the tile waits for its input. A thread takes 128 bytes of each K block.
  TILEPIPE_DEVICE void prefetch_weights(int thread, int k) const {
    const StagePlan& plan = stage().plan;
    const bool is_gate = thread >= stage().tile_columns.value;
    const int line = is_gate ? thread - stage().tile_columns.value : thread;
    const int along_k = product().transposed ? line % kBlockK : 0;
    if (!plan.stream_weights || thread >= plan.tile_width || line - along_k >= columns()) return;
    const Strided matrix = weights(is_gate);
#pragma unroll 1
    for (int left = plan.window_kib * 1024;
         left > 0 && k < smaller(work.k_end, product().inputs / kBlockK);
         left -= plan.tile_width * kBlockRowBytes, ++k) {
      ptx::prefetch_line(weight_at(matrix, line - along_k, k * kBlockK + along_k));
    }
  }
};

}  // namespace tilepipe::kernels::portable
