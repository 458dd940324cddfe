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
/// Output leaves in chunks of one swizzled row's width.
inline constexpr int kChunkColumns = 64;

struct Bias {
  const std::uint16_t* values;  ///< Null for none.
  std::int64_t stride;
};

struct StageOperands {
  Bias bias;
  int block_bytes;   ///< Shared memory for one K block: its tokens, then its weights.
  int weight_boxes;  ///< Loads that bring one K block of weights; the gate's come first.
  int weight_box_rows;
  Activation activation;
  bool gated;
  bool transposed;
};

struct ChainParameters {
  SignalSlot signals;
  TicketRules rules;
  std::uint64_t timeout_ns;
  MissedDeadline* missed_deadline;
  float* partials;
  Bias gate_bias;
  int token_rows;     ///< Rows of shared memory that a tile's tokens take.
  bool has_residual;  ///< In the last stage.
  Schedule schedule;
  StageOperands stages[kMaxLayers];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
  Probe probe;
};

struct StageMaps {
  CUtensorMap input;
  CUtensorMap weight;
  CUtensorMap output;       ///< For whole chunks.
  CUtensorMap output_tail;  ///< For the narrower last chunk of a tile, which is not swizzled.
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
