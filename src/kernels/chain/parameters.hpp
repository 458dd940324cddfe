// What the host hands to the chain kernel.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "plan/links.hpp"
#include "plan/missed_deadline.hpp"
#include "plan/norm_schedule.hpp"
#include "plan/probe.hpp"
#include "plan/ragged_schedule.hpp"
#include "plan/tickets.hpp"

namespace tilepipe::kernels {

inline constexpr int kChainThreads = 384;
inline constexpr int kChainSharedBytes = 227 * 1024;
/// The width of one swizzled row, and so of a box of output or residual.
inline constexpr int kChunkColumns = 64;

struct Bias {
  const std::uint16_t* values;  ///< Null for none.
  std::int64_t stride;
  std::int64_t expert_stride;
};

/// The loads that bring one K block of a tile's weights.
enum class WeightForm : std::uint8_t {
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
  WeightForm weight_form;
  Activation activation;
  bool gated;
};

struct ChainParameters {
  SignalSlot signals;
  TicketRules rules;
  Schedule schedule;
  std::uint64_t timeout_ns;
  MissedDeadline* missed_deadline;
  float* partials;
  Bias gate_bias;
  int addend_count;                  ///< In the last stage: the residual, or the links' addends.
  bool is_up_first;                  ///< In interleaved weights.
  StageOperands stages[kMaxLayers];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
  Probe probe;
  NormSchedule norm;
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

/// Links (plan/links.hpp) as the kernel reads them. All zeros stands for none.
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

/// What a launch's tasks are. Each has kernels of its own, with no trace of the others.
enum class Form : std::uint8_t { kChain, kExperts, kGroups };

struct ShortOperands {
  static constexpr Form kForm = Form::kChain;
  TensorMaps<kShortChain> maps;
};

struct LongOperands {
  static constexpr Form kForm = Form::kChain;
  TensorMaps<kMaxLayers> maps;
  LinkParameters links;
};

/// A tile that only one warpgroup multiplies loads its tokens so many at a time.
inline constexpr int kFewRows = 16;

struct ExpertOperands {
  static constexpr Form kForm = Form::kExperts;
  /// Weight maps have the expert as a third dimension. `output_tail` takes kExpertRowStep rows.
  TensorMaps<kShortChain> maps;
  CUtensorMap few_inputs;
  ExpertSchedule schedule;
  ConstMatrix x;        ///< Gathered by the first stage. It has no data in a launch without that.
  ConstMatrix results;  ///< The second layer's sorted rows.
  Matrix out;
  Choices choices;
  GateClamp clamp;
  float inverse_alpha;
  bool has_clamp;
};

struct GroupMaps {
  CUtensorMap input;
  CUtensorMap weight;
  CUtensorMap output;
};

struct GroupOperands {
  static constexpr Form kForm = Form::kGroups;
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
  bool is_per_row;  ///< Such FP32 scales apply to the finished sums.
};

struct StageScales {
  ScaleSource weight;
  TokenScales input;
  TokenScales output;  ///< Unless it has outlets.
  int scale_columns;   ///< The MXFP8 scales in a row.
  Fp8Format format;
};

/// The operands of a launch with quantised weights. Its kernel serves both 16-bit formats.
template <typename Base, int kStages>
struct WithScales : Base {
  ScaleSource gate_scales;
  StageScales scales[kStages];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
  DType dtype;
};

using ScaledShortOperands = WithScales<ShortOperands, kShortChain>;
using ScaledLongOperands = WithScales<LongOperands, kMaxLayers>;
using ScaledExpertOperands = WithScales<ExpertOperands, kShortChain>;

enum class ChainVariant : std::uint8_t {
  kShort,         ///< Takes (ChainParameters, ShortOperands).
  kLong,          ///< Takes (ChainParameters, LongOperands).
  kInstrumented,  ///< As kLong, and obeys ChainParameters::probe.
  kExperts,       ///< Takes (ChainParameters, ExpertOperands).
  kInstrumentedExperts,
  kGroups,  ///< Takes (ChainParameters, GroupOperands), and obeys the probe.
};

inline constexpr int kChainVariants = 6;

/// The kernels, for cudaLaunchKernelExC. The last three variants are the ragged ones.
const void* bf16_chain_kernel(ChainVariant variant);
const void* fp16_chain_kernel(ChainVariant variant);
const void* ragged_chain_kernel(DType dtype, ChainVariant variant);
/// These take their operands WithScales, and have no kGroups.
const void* fp8_chain_kernel(ChainVariant variant);
const void* mxfp8_chain_kernel(ChainVariant variant);

}  // namespace tilepipe::kernels
