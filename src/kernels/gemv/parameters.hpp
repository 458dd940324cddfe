#pragma once

#include "core/activation.hpp"
#include "kernels/common/group_scales.hpp"
#include "kernels/small_launch.hpp"
#include "plan/gemv.hpp"

namespace tilepipe::kernels::gemv {

/// One of a lane's rows, for the lanes' first output column.
struct Row {
  const std::uint8_t* codes;
  std::int64_t expert_bytes;
  int scale_row;
  const std::uint16_t* bias;  ///< Null for none.
};

struct Parameters {
  Routing routing;
  ConstMatrix input;
  Matrix out;
  bool gathers;
  bool is_gated;
  int split_shift;
  /// A gate's row and up's in turn, or else four rows that follow one another.
  Row rows[kGemvLaneRows];  // NOLINT(modernize-avoid-c-arrays): indexed in the kernel.
  /// These three lead to the next output column.
  std::int64_t row_bytes;
  int scale_row_step;
  std::int64_t bias_stride;
  std::int64_t bias_expert_stride;
  /// From the stored matrix's first row on.
  GroupScales groups;
  int scale_row_shift;
  Activation activation;
  ClampSteps clamp;
};

cudaError_t launch(DType dtype, const Parameters& parameters, int most_tiles,
                   const SmallLaunch& launch);

}  // namespace tilepipe::kernels::gemv
