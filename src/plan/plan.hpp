// A plan says how a chain is cut into tasks. It is a plain value and needs no GPU.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "core/arithmetic.hpp"
#include "core/shape.hpp"

namespace tilepipe {

/// One side of a tile is two warpgroups of 64 rows, which are tokens unless the plan is swapped.
/// The other side, its width, is free.
inline constexpr int kTileRows = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpRows = 16;
/// The step along K: one 128-byte swizzled row of 16-bit weights, or of quantised ones.
inline constexpr int kBlockK = 64;
inline constexpr int kQuantizedBlockK = 128;
inline constexpr int kTileWidthStep = 16;
inline constexpr int kTokenWidthStep = 8;
inline constexpr int kMaxTileWidth = 256;
inline constexpr int kMaxSplits = 8;
inline constexpr int kMaxSlotDepth = 8;
/// The shared memory through which operands stream.
inline constexpr int kRingKib = 192;
inline constexpr int kRingBytes = kRingKib * 1024;
inline constexpr int kRingSlots = 16;
/// One row of one K block of weights, in any precision.
inline constexpr int kBlockRowBytes = kBlockK * kElementBytes;

TILEPIPE_HOST_DEVICE constexpr int block_k(MainLoop main_loop) {
  return traits(main_loop).block_k;
}

/// One token's part of a K block.
TILEPIPE_HOST_DEVICE constexpr int token_row_bytes(MainLoop main_loop) {
  return traits(main_loop).token_row_bytes();
}

/// The loops that widen weights are built for these tokens in a tile. The last two fit 512 and
/// 1024 tokens with little to spare, and leave the ring three K blocks.
TILEPIPE_HOST_DEVICE constexpr int widened_width(int number) {
  return number == 0 ? 16 : number <= 4 ? 32 * number : 32 * number + 16;
}
inline constexpr int kWidestWidened = 6;

/// The first that holds so many tokens, or else the last.
TILEPIPE_HOST_DEVICE constexpr int widened_width_number(int tokens) {
  int number = 0;
  for (int each = 0; each < kWidestWidened; ++each) number += tokens > widened_width(each) ? 1 : 0;
  return number;
}

inline std::int64_t k_blocks(const LayerShape& layer) {
  return ceil_div(layer.inputs, block_k(layer.main_loop));
}

/// Which two tiles a cluster of two takes. Each block loads half of what they have in common.
enum class Pairing : std::uint8_t {
  kSharedWeights,  ///< Two token tiles of the same columns.
  kSharedTokens,   ///< Two column tiles of the same tokens.
};

struct StagePlan {
  /// Weight rows in a tile, those of the gate included.
  int tile_width = kMaxTileWidth;
  /// Pieces that K is cut into. The last piece, the finisher, adds the others' partials to its own.
  int splits = 1;
  /// K blocks that the finisher takes beyond an even share, to cover the others' hand-over.
  int finisher_lead = 0;
  /// K blocks in one slot of the shared-memory ring.
  int slot_depth = 1;
  /// A raster band: the token tiles that sweep the weights together, so that L2 serves both
  /// operands.
  int band_tiles = 16;
  Pairing pairing = Pairing::kSharedWeights;
  /// Marks weights evict-first in L2.
  bool stream_weights = false;
  /// The KiB of the ring for which weights may be on their way. More than DRAM's latency calls for
  /// only lengthens the queues in which stores, signals and inputs wait too.
  int window_kib = kRingKib;
  /// Slots by which the first warpgroup ends a task ahead of the second, so that each one's
  /// epilogue runs beside the other's multiplying.
  int stagger_slots = 0;
  /// For experts: tickets go to the busiest and the idlest in turn, so that tiles which DRAM limits
  /// run beside those which arithmetic limits.
  bool mixes_experts = false;
  /// If not zero, it replaces `window_kib` until a task's first input has come, so that the signals
  /// and loads which the task waits for meet short queues. With several token tiles that holds only
  /// for a block's first task.
  int waiting_window_kib = 0;

  friend bool operator==(const StagePlan&, const StagePlan&) = default;
};

struct Plan {
  int cluster_size = 1;
  int stage_count = 0;
  std::array<StagePlan, kMaxLayers> stages = {};
  /// Zero, or the tokens in a tile of a swapped plan: one whose tiles have kTileRows weight rows
  /// and take their width from the tokens, so that they fit any count.
  int token_width = 0;
  /// It is for the decode kernel, where a cluster shares out K (decode_schedule.hpp). Of a stage,
  /// only the tile's width and the two windows count then.
  bool is_decode = false;

  [[nodiscard]] bool is_swapped() const { return token_width != 0; }
  [[nodiscard]] int tile_tokens() const { return is_swapped() ? token_width : kTileRows; }

  friend bool operator==(const Plan&, const Plan&) = default;
};

struct TimedPlan {
  double time_us;  ///< As predicted.
  Plan plan;
};

inline int tile_columns(const StagePlan& stage, const LayerShape& layer) {
  return layer.gated ? stage.tile_width / 2 : stage.tile_width;
}

/// The narrowest tile that a layer allows. All others are multiples of it.
inline int tile_width_step(const LayerShape& layer) {
  const int weights = layer.gated ? 2 : 1;
  const MainLoopTraits loop = traits(layer.main_loop);
  if (loop.swapping == Swapping::kAlways) return kTileRows;
  // A tile finds the peak of each scale's values by itself.
  if (layer.quantizes_output) return weights * loop.block_k;
  // Transposed weights arrive in swizzled squares, and a link's flags cover as many columns.
  if (layer.transposed || layer.link != Link::kNone) return weights * kBlockK;
  if (loop.rows_per_scale != 0)
    return layer.gated ? 2 * loop.rows_per_scale : loop.rows_per_scale / 2;
  return kTileWidthStep;
}

inline bool allows_width(const LayerShape& layer, int width) {
  const int step = tile_width_step(layer);
  const MainLoopTraits loop = traits(layer.main_loop);
  return width >= step && width <= loop.max_tile_width && width % step == 0 &&
         (loop.rows_per_scale == 0 || width < loop.rows_per_scale ||
          width % loop.rows_per_scale == 0);
}

/// Whether the layer can run in a swapped plan. There a gate's rows alternate with the other
/// weight's, eight at a time, so that one thread holds both accumulators of a column.
inline bool can_swap(const LayerShape& layer) {
  const Swapping swapping = traits(layer.main_loop).swapping;
  if (swapping != Swapping::kOptional) return swapping == Swapping::kAlways;
  return !layer.transposed && layer.link == Link::kNone &&
         (!layer.gated || (layer.outputs % 8 == 0 && !layer.scattered_gate));
}

/// The most tokens in a tile of a swapped plan. Experts and links count in tiles of kTileRows.
inline int widest_token_tile(const ChainShape& shape) {
  const MainLoopTraits loop = traits(shape.main_loop());
  const int most = shape.layers().front().link == Link::kNone ? loop.max_tile_width : kTileRows;
  const int widest = loop.widens_weights() ? widened_width(widened_width_number(most)) : most;
  return static_cast<int>(smaller(round_up(shape.tokens, kTokenWidthStep), widest));
}

/// The rows of shared memory that a tile's tokens take.
inline int token_box_rows(const Plan& plan, std::int64_t tokens) {
  return plan.is_swapped() ? plan.token_width
                           : static_cast<int>(round_up(smaller(tokens, kTileRows), 8));
}

/// The shared memory that one K block of both operands takes.
inline int block_bytes(const Plan& plan, const StagePlan& stage, const ChainShape& shape) {
  const MainLoopTraits loop = traits(shape.main_loop());
  return token_box_rows(plan, shape.tokens) * loop.token_row_bytes() +
         stage.tile_width * loop.weight_row_bytes();
}

inline int ring_slots(const StagePlan& stage, int bytes_per_block) {
  return smaller(kRingBytes / (stage.slot_depth * bytes_per_block), kRingSlots);
}

/// The rows that a tile's split-K partials have room for: those of every warp with work.
inline int partial_rows(const Plan& plan, std::int64_t tokens) {
  return plan.is_swapped() ? kTileRows
                           : static_cast<int>(round_up(smaller(tokens, kTileRows), kWarpRows));
}

/// The width that the matrix instruction runs at.
inline int product_width(const Plan& plan, const StagePlan& stage) {
  return plan.is_swapped() ? plan.token_width : stage.tile_width;
}

/// The workspace that one tile's split-K partials take.
inline std::int64_t tile_partial_bytes(const Plan& plan, const StagePlan& stage,
                                       std::int64_t tokens) {
  return std::int64_t{sizeof(float)} * (stage.splits - 1) * product_width(plan, stage) *
         partial_rows(plan, tokens);
}

/// Why the plan cannot run this shape, or nothing if it can. Ragged work gives its count of token
/// tiles.
std::optional<std::string> find_flaw(const Plan& plan, const ChainShape& shape,
                                     std::int64_t token_tiles = 0);

/// One short line for people, such as "128x224w | 128x64t/2": each stage's tokens by weight rows,
/// what a cluster shares (weights or tokens), and the pieces of K. A decode plan has no tokens.
std::string describe(const Plan& plan);

}  // namespace tilepipe
