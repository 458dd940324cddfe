// What the host hands to the Hopper kernel.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/common/group_scales.hpp"
#include "kernels/common/parameters.hpp"
#include "plan/links.hpp"

namespace tilepipe::kernels::hopper {

inline constexpr int kThreads = 384;
inline constexpr int kSharedBytes = 227 * 1024;
/// The width of one swizzled row, and so of a box of output or residual.
inline constexpr int kChunkColumns = 64;

struct Bias {
  const std::uint16_t* values;  ///< Null for none.
  std::int64_t stride;
  std::int64_t expert_stride;
};

/// The loads that bring one K block of a tile's weights.
enum class WeightLayout : std::uint8_t {
  kPlain,
  kGateThenUp,
  kInterleaved,  ///< One load of eight rows from each of gate and up in turn, lower address first.
  kTransposed,   ///< One load for each 64 rows, the gate's first.
};

/// A tile leaves in chunks, each 32 values of every thread of a warpgroup. They follow one another
/// along the tile's width: across its columns, or down its tokens in a swapped plan.
struct Chunks {
  int count;
  int whole_count;  ///< The last one may be narrower.
  int step;
  int warpgroup_step;  ///< From the first warpgroup's chunks to the second's, along the other side.
  int bytes;
  int row_bytes;
};

struct StageOperands {
  Bias bias;
  int block_bytes;  ///< Shared memory for one K block: its tokens, then its weights.
  Chunks chunks;
  WeightLayout weight_layout;
  Activation activation;
  bool gated;
};

struct Parameters : LaunchParameters {
  Bias gate_bias;
  int addend_count;                  ///< In the last stage: the residual, or the links' addends.
  bool is_up_first;                  ///< In interleaved weights.
  StageOperands stages[kMaxLayers];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

struct StageMaps {
  CUtensorMap input;
  CUtensorMap input_tail;  ///< For a chain's last token tile, unless it is full.
  CUtensorMap weight;
  CUtensorMap output;       ///< For whole chunks.
  CUtensorMap output_tail;  ///< For a tile's narrower last chunk.
};

/// A launch copies its parameters, so short chains pass a short list.
template <int kStages>
struct TensorMaps {
  CUtensorMap gate;
  CUtensorMap residual;
  StageMaps stages[kStages];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

struct LinkedStage {
  LinkFlags input_flags;
  int input_flag_count;  ///< In one row of tiles.
  int turn_ns;           ///< From link_turn_ns().
  bool has_inlet;
  bool has_outlet_flags;
  std::uint8_t first_outlet;
  std::uint8_t end_outlet;
};

struct LinkedOutlet {
  LinkFlags flags;
  int first_block;  ///< Of kLinkColumns, among the stage's.
  int block_count;
  TokenScales scales;
};

/// Links (plan/links.hpp) as the kernel reads them. All zeros stands for none, in a
/// chain that is only long, clamped or probed.
struct LinkParameters {
  // NOLINTBEGIN(modernize-avoid-c-arrays): indexed in kernels.
  CUtensorMap outlet_maps[kMaxOutlets];
  CUtensorMap addend_maps[kMaxDevices];
  LinkedOutlet outlets[kMaxOutlets];
  LinkFlags addend_flags[kMaxDevices];
  LinkedStage stages[kMaxLayers];
  // NOLINTEND(modernize-avoid-c-arrays)
  LinkHeader* header;
  int device;
};

inline constexpr int kShortChain = 2;
using ChainOperands = TensorMaps<kShortChain>;

struct LinkedOperands {
  TensorMaps<kMaxLayers> maps;
  LinkParameters links;
};

/// A tile that only one warpgroup multiplies loads its tokens so many at a time.
inline constexpr int kFewRows = 16;

struct ExpertOperands {
  /// Weight maps have the expert as a third dimension. `output_tail` takes kExpertRowStep rows.
  TensorMaps<kShortChain> maps;
  CUtensorMap few_inputs;
  ConstMatrix x;  ///< Gathered by the first stage. It has no data in a launch without that.
  ExpertParameters experts;
};

struct GroupMaps {
  CUtensorMap input;
  CUtensorMap weight;
  CUtensorMap output;
};

struct GroupOperands {
  GroupMaps maps[kMaxGroups];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
  GroupSchedule schedule;
  /// In a box of each one's input. There is no room for a second map.
  std::uint8_t input_box_rows[kMaxGroups];  // NOLINT(modernize-avoid-c-arrays)
};

/// Where a weight's scales lie. Strides count scales, and the rest is as in WeightScales.
struct ScaleSource {
  const void* data;
  std::int64_t expert_stride;
  std::int64_t row_stride;
  std::int64_t column_stride;
  int first_row;
  std::int16_t row_step;
  bool is_per_row;  ///< Such FP32 scales apply to the finished accumulators.
};

struct StageScales {
  ScaleSource weight;
  TokenScales input;
  TokenScales output;  ///< Unless it has outlets.
  Fp8Format format;
};

/// What FP8 and widened weights add. Their kernels serve both 16-bit types. Fewer stages make a
/// prefix of more, so the host can offer the longest to any kernel.
template <int kStages>
struct ScaleOperands {
  DType dtype;
  ScaleSource gate;
  StageScales stages[kStages];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

template <int kStages>
struct WidenedOperands {
  DType dtype;
  GroupScales gate;
  GroupScales stages[kStages];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
};

/// What a launch needs of its kernel.
struct Variant {
  MainLoop main_loop;
  DType dtype;
  OperationKind operation;
  bool has_probe;
};

/// The kernel for cudaLaunchKernelExC, or null if variants.cuh lists none. It takes Parameters, the
/// operation's operands and the format's. Each shard of the build defines one of these.
template <int kShard = 0>
const void* find_kernel(const Variant& variant);

}  // namespace tilepipe::kernels::hopper
