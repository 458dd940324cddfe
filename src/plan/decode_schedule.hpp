// The decode kernel's stages, and its task(). A task is one tile for all tokens. The blocks of a
// cluster take its steps along K in turn, and each then finishes the tile for some of the tokens.
#pragma once

#include <climits>
#include <span>

#include "core/passes.hpp"
#include "plan/schedule.hpp"

namespace tilepipe {

inline constexpr int kMaxDecodeTokens = 64;
inline constexpr int kMaxDecodeCluster = 4;
/// In one launch: a dense layer's three GEMMs, two passes over rows, and its next projections.
inline constexpr int kMaxDecodeStages = 5 + kMaxNextProjections;
/// With the narrowest tiles, the flags of all stages are still counted in 32 bits.
inline constexpr std::int64_t kMaxDecodeOutputs = 1 << 24;
inline constexpr int kDecodeWidthStep = 8;
/// A step loads two panels of up to so many weight rows, one for each warpgroup.
inline constexpr int kPanelRows = 64;

/// With more tokens, FP8 weights go through wgmma: each warp's own loads of the tokens would cost
/// more than its waits.
inline constexpr int kMostWarpTokens = 32;
/// The same for 4-bit weights, whose steps have twice the columns.
inline constexpr int kMostFourBitWarpTokens = 16;

/// The columns of a panel, whose rows have 128 bytes in any format.
TILEPIPE_HOST_DEVICE constexpr int decode_block_k(MainLoop main_loop) {
  return kBlockRowBytes * 8 / traits(main_loop).weight_bits;
}

/// The tokens of the kernel that serves so many.
constexpr int decode_width(int tokens) {
  return tokens <= 8 ? 8 : tokens <= 16 ? 16 : tokens <= 32 ? 32 : kMaxDecodeTokens;
}

/// The steps of weights that its ring holds. More tokens take room from them.
TILEPIPE_HOST_DEVICE constexpr int decode_slots(int width) {
  return width == 8 ? 12 : width == 16 ? 11 : width == 32 ? 8 : 6;
}

/// The partial sums of squares that a norm leaves to the next GEMM: a pair of tokens' two floats
/// for each tile, then the next pair's.
struct DeferredNorm {
  float* squares = nullptr;
  int tiles = 0;
  float eps = 0;
};

/// How a stage uses the weights of the experts that some token chose (decode_experts.hpp).
enum class Stacking : std::uint8_t {
  kNone,
  kOutputs,  ///< Each expert has tiles of its own.
  kInputs,   ///< Each tile takes all experts in turn.
};

/// One stage's operands. A pass over rows has no `layer.weight`, and computes `stream`. A GEMM does
///
///     stream.out = stream.residual + layer(stream.input / rms)
///     stream.normed = stream.out * (offset + weight), of stream.norm
///
/// So its norm is no stage: the readers of `normed` divide their product by the rms.
struct DecodeStage {
  Layer layer = {};
  AddNorm stream = {};
  DeferredNorm own_norm = {};
  DeferredNorm input_norm = {};
  int source = -1;  ///< The stage that writes its input.
  /// Its place in the plan, which a layer's next projections share. A pass has the next GEMM's.
  int planned = 0;
  /// Its product and bias are added up over devices, as that one of PeerSums, ahead of all else.
  int peer_sum = -1;
  // The rest is for launches with experts.
  int second_source = -1;  ///< One that only its epilogue reads.
  Stacking stacking = Stacking::kNone;
  bool chooses = false;       ///< It is the pass that chooses experts.
  bool gives_logits = false;  ///< Each two elements of `stream.out` are an FP32 value.
  bool has_shared_gate = false;

  [[nodiscard]] bool is_gemm() const { return layer.weight.data != nullptr; }
};

/// What a step's second panel holds.
enum class Panels : std::uint8_t {
  kRows,       ///< The next weight rows.
  kGateAndUp,  ///< Up's rows, beside the gate's.
  kHalves,     ///< The next K block of the same rows.
};

struct DecodeStageSchedule {
  int first_ticket;
  int tiles;         ///< A pass over rows counts as one tile.
  int tile_columns;  ///< Of the output.
  int outputs;
  int inputs;
  int panel_rows;
  int block_k;  ///< A panel's columns.
  int steps;
  int first_flag;
  /// One for each block that stores a part of the tile. Zero if no stage of the launch reads it.
  Divisor flags_per_tile;
  int source;  ///< -1 if its input is there from the start.
  int layer;
  /// As the windows of StagePlan, in steps.
  int window;
  int waiting_window;
  /// A block takes 1 << run_shift steps in a row.
  int run_shift;
  int second_source;
  Divisor per_expert;  ///< Its tiles, or a block's steps.
  StageKind kind;
  Panels panels;
  Stacking stacking;

  [[nodiscard]] TILEPIPE_HOST_DEVICE int step_columns() const {
    return panels == Panels::kHalves ? 2 * block_k : block_k;
  }
  [[nodiscard]] TILEPIPE_HOST_DEVICE int step_bytes() const {
    return 2 * panel_rows * kBlockRowBytes;
  }
  [[nodiscard]] TILEPIPE_HOST_DEVICE int end_flag() const {
    return first_flag + tiles * flags_per_tile.value;
  }
};

/// Tickets are in dependency order: a task waits only on lower ones.
struct DecodeSchedule {
  int tokens;
  int cluster_size;
  int cluster_shift;
  /// The blocks that finish a tile. Pair p of the tokens belongs to block p % cluster_size.
  int owners;
  int ticket_count;
  int flag_count;
  int stage_count;
  /// From this ticket on, task() needs to know the experts, and those come from that stage or -1.
  int first_expert_ticket;
  int choosing_stage;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): indexed in kernels.
  DecodeStageSchedule stages[kMaxDecodeStages];
};

/// What ChainShape alone says of whether the decode kernel can run it.
bool fits_decode(const ChainShape& shape);
std::optional<std::string> find_decode_flaw(const Plan& plan, const ChainShape& shape);

/// How a tile of so many weight rows is cut up. It leaves out tickets, flags and windows.
DecodeStageSchedule decode_tiling(const LayerShape& layer, int tile_width);

/// One launch of these stages, of which the first is number `first` of its call.
DecodeSchedule make_schedule(std::span<const DecodeStage> stages, int first, const Plan& plan,
                             int most_experts = 0);

/// In a GEMM `column_tile` is the tile, and `k_end` the count of the block's steps. In a pass over
/// rows `row_tile` is the token. `is_finisher` says that the block stores something.
TILEPIPE_HOST_DEVICE Task task(const DecodeSchedule& schedule, int ticket, int rank) {
  Task work{};
  while (work.stage + 1 < schedule.stage_count &&
         ticket >= schedule.stages[work.stage + 1].first_ticket) {
    ++work.stage;
  }
  const DecodeStageSchedule& stage = schedule.stages[work.stage];
  const int number = ticket - stage.first_ticket;
  work.kind = stage.kind;
  work.split = rank;
  if (stage.kind == StageKind::kGemm) {
    work.column_tile = number;
    const int lap_shift = schedule.cluster_shift + stage.run_shift;
    const int rest = (stage.steps & ((1 << lap_shift) - 1)) - (rank << stage.run_shift);
    work.k_end = (stage.steps >> lap_shift << stage.run_shift) +
                 (rest < 0 ? 0 : smaller(rest, 1 << stage.run_shift));
    work.rows = schedule.tokens;
    work.has_tile = true;
    work.is_finisher = rank < schedule.owners;
  } else {
    work.row_tile = (number << schedule.cluster_shift) + rank;
    work.has_tile = work.is_finisher = work.row_tile < schedule.tokens;
  }
  return work;
}

/// Where along K the task's step `index` starts.
TILEPIPE_HOST_DEVICE int step_start(const DecodeSchedule& schedule, const Task& work, int index) {
  const DecodeStageSchedule& stage = schedule.stages[work.stage];
  return ((((index >> stage.run_shift << schedule.cluster_shift) + work.split) << stage.run_shift) +
          (index & ((1 << stage.run_shift) - 1))) *
         stage.step_columns();
}

/// The flag that the task publishes when done, or -1.
TILEPIPE_HOST_DEVICE int published_flag(const DecodeSchedule& schedule, const Task& work) {
  const DecodeStageSchedule& stage = schedule.stages[work.stage];
  if (!work.is_finisher || stage.flags_per_tile.value == 0) return -1;
  return stage.first_flag + (work.kind == StageKind::kGemm
                                 ? (work.weight * stage.per_expert.value + work.column_tile) *
                                           stage.flags_per_tile.value +
                                       work.split
                                 : work.row_tile);
}

/// How many columns of a stage's output are there once the flags before `flag` are published.
TILEPIPE_HOST_DEVICE int columns_before(const DecodeStageSchedule& source, int flag) {
  if (flag >= source.end_flag()) return INT_MAX;
  return (flag - source.first_flag) / source.flags_per_tile * source.tile_columns;
}

}  // namespace tilepipe
