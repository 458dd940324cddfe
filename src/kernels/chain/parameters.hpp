// What the host hands to the chain kernel.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "plan/missed_deadline.hpp"
#include "plan/probe.hpp"
#include "plan/schedule.hpp"
#include "plan/tickets.hpp"

namespace tilepipe::kernels {

inline constexpr int kChainThreads = 384;
inline constexpr int kChainSharedBytes = 227 * 1024;
/// The width of one swizzled row, and so of a box of output or residual.
inline constexpr int kChunkColumns = 64;

struct Bias {
  const std::uint16_t* values;  ///< Null for none.
  std::int64_t stride;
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
  bool is_up_first;                  ///< In interleaved weights.
  bool has_residual;                 ///< In the last stage.
  StageOperands stages[kMaxLayers];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
  Probe probe;
};

struct StageMaps {
  CUtensorMap input;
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

inline constexpr int kShortChain = 2;

enum class ChainVariant : std::uint8_t {
  kShort,         ///< Takes (ChainParameters, TensorMaps<kShortChain>).
  kLong,          ///< Takes (ChainParameters, TensorMaps<kMaxLayers>).
  kInstrumented,  ///< As kLong, and obeys ChainParameters::probe.
};

/// The kernels, for cudaLaunchKernelExC.
const void* bf16_chain_kernel(ChainVariant variant);
const void* fp16_chain_kernel(ChainVariant variant);

}  // namespace tilepipe::kernels
