// What the host hands to the decode kernel.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "core/activation.hpp"
#include "core/router.hpp"
#include "kernels/common/group_scales.hpp"
#include "kernels/common/stream_operands.hpp"
#include "plan/decode_experts.hpp"
#include "plan/missed_deadline.hpp"
#include "plan/peer_sums.hpp"
#include "plan/probe.hpp"
#include "plan/tickets.hpp"

namespace tilepipe::kernels::decode {

inline constexpr int kThreads = 512;
inline constexpr int kSharedBytes = 227 * 1024;
/// The columns of one box of the input.
inline constexpr int kBoxColumns = 64;

/// What one weight's rows come with. Each 32-bit word of the scales serves one row's K block.
struct RowOperands {
  const std::uint16_t* bias;  ///< Null for none.
  std::int64_t bias_stride;
  const std::uint8_t* scales;  ///< Null for 16-bit weights.
  std::int64_t scale_row_bytes;
  std::int64_t scale_block_bytes;
  std::uint8_t scale_row_shift;
  ScaleType scale_type;
  Fp8Format format;
};

struct StageOperands {
  StreamOperands stream;
  RowOperands rows;
  float* squares;
  const float* input_squares;
  int input_tiles;  ///< That left those.
  float input_eps;
  Activation activation;
  std::uint8_t maps;  ///< Its place among the GEMMs.
  // As in DecodeStage.
  std::int8_t peer_sum;
  bool chooses : 1;
  bool gives_logits : 1;
  bool has_shared_gate : 1;
};

struct StageMaps {
  CUtensorMap input;
  CUtensorMap weight;
};

struct GateOperands {
  RowOperands rows;
  ClampSteps clamp;
};

struct Parameters {
  SignalSlot signals;
  TicketRules rules;
  std::uint64_t timeout_ns;
  MissedDeadline* missed_deadline;
  Probe probe;
  DecodeSchedule schedule;
  GateOperands gate;  ///< Beside the experts, a launch has one at most.
  // NOLINTBEGIN(modernize-avoid-c-arrays): indexed in kernels.
  StageOperands stages[kMaxDecodeStages];
  CUtensorMap gate_map;
  StageMaps maps[kMaxLayers];
  // NOLINTEND(modernize-avoid-c-arrays)
  PeerSums peers;
};

/// Where an expert's biases and scales lie, from those of the first.
struct StackOperands {
  std::int64_t bias_stride;
  std::int64_t scale_bytes;
  /// As in WeightScales.
  int gate_row;
  int up_row;
  int row_step;
  /// The first expert's scales, if they are FP8's and lie together.
  const std::uint8_t* scales;
  int prefetched_bytes;
};

/// All its maps have three dimensions, the last for the experts.
struct ExpertParameters : Parameters {
  CUtensorMap expert_gate_map;
  GateOperands expert_gate;
  StackOperands up;
  StackOperands down;
  Choices choices;
  int experts;
  ExpertChoice choice;
  Logits shared_gate;
};

struct FourBitOperands {
  GroupScales weights[kMaxLayers];  // NOLINT(modernize-avoid-c-arrays): indexed in kernels.
  GroupScales gate;
  GroupScales expert_gate;
};

template <typename Base>
struct WithFourBits : Base {
  FourBitOperands four_bits;
};

template <bool kHasExperts, bool kHasFourBits,
          typename Base = std::conditional_t<kHasExperts, ExpertParameters, Parameters>>
using ParametersOf = std::conditional_t<kHasFourBits, WithFourBits<Base>, Base>;

/// The kernel for so many tokens, for cudaLaunchKernelExC. Each kind has a file of its own.
template <DType kDType, bool kHasExperts, bool kHasFourBits, bool kHasSums>
const void* find_kernel(int tokens);

}  // namespace tilepipe::kernels::decode
