// Reads a weight, which is a torch.Tensor or a tilepipe.QuantizedTensor.
#pragma once

#include <optional>

#include "tensor.hpp"

namespace tilepipe::python {

struct Weight {
  Tensor values;  ///< Bytes, if it has scales. Its dtype() means nothing then.
  std::optional<Scales> scales = std::nullopt;
  /// The FP32 copy that `scales` points into, if the weight's own are narrower. Otherwise null.
  nb::object widened_scales = {};
};

/// Throws TypeError or ValueError. The caller keeps the argument and `widened_scales` alive.
Weight read_weight(const Argument& argument);
/// As the kernels read them.
nb::handle scale_dtype_of(Recipe recipe);

}  // namespace tilepipe::python
