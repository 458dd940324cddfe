// What the host hands to the portable kernel.
#pragma once

#include <cstdint>

#include "kernels/common/parameters.hpp"

namespace tilepipe::kernels::portable {

inline constexpr int kThreads = 256;
/// All that a block can have on sm_86, sm_89 and sm_120. It holds two slots of the widest tile.
inline constexpr int kSharedBytes = 99 * 1024;
/// GPUs that have this much take a third. A fourth gains nothing.
inline constexpr int kDeepSharedBytes = kSharedBytes + (kTileRows + kMaxTileWidth) * kBlockRowBytes;

/// Rows that start on 16 bytes, or the values of a vector. Null stands for none.
struct Strided {
  std::uint16_t* data;
  std::int64_t stride;
};

/// The GEMM of a stage, or of a group.
struct Product {
  Strided input;
  Strided weight;
  Strided output;
  int inputs;
  int outputs;
  bool transposed;  ///< The weights' rows, and the gate's, run along the outputs.
};

/// What a stage has beyond its GEMM.
struct StageExtras {
  Strided gate;
  Strided bias;
  Strided gate_bias;
  Strided residual;
  ExpertStrides expert_strides;
  Activation activation;
};

struct Parameters : LaunchParameters {
  OperationKind operation;  ///< Never kLinkedChain.
  DType dtype;
  /// Blocks that are done take over those that have not started; see TicketSource.
  bool draws_by_permit;
  bool has_deep_ring;  ///< The launch has kDeepSharedBytes.
  ExpertParameters experts;
  // NOLINTBEGIN(modernize-avoid-c-arrays): indexed in kernels.
  StageExtras extras[kMaxLayers];
  Product products[kMaxGroups];
  // NOLINTEND(modernize-avoid-c-arrays)
  GroupSchedule groups;
};

/// For cudaLaunchKernelExC. The kernel takes (Parameters).
const void* chain_kernel();

}  // namespace tilepipe::kernels::portable
