// Converts a window of a view to dense FP32 rows.
#pragma once

#include <Eigen/Core>

#include "core/chain.hpp"

namespace tilepipe::cpu {

using Floats = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

struct Window {
  int row;
  int column;
  int rows;
  int columns;
};

void widen(DType dtype, const ConstMatrix& view, const Window& window, float* target);
void widen(Fp8Format format, const ConstMatrix& view, const Window& window, float* target);
/// With `applies_scales`, the window starts where a block of scales does.
void widen_weight(DType dtype, const ConstMatrix& view, const std::optional<WeightScales>& scales,
                  bool applies_scales, const Window& window, float* target);

}  // namespace tilepipe::cpu
