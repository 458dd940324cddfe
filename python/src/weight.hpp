// Reads a weight, which is a torch.Tensor or a tilepipe.QuantizedTensor.
#pragma once

#include <optional>

#include "tensor.hpp"

namespace tilepipe::python {

struct Weight {
  Tensor values;  ///< Bytes, if it has scales. Its dtype() means nothing then.
  std::optional<ConstScales> scales = std::nullopt;
};

/// Throws TypeError or ValueError. The caller keeps `object` alive.
Weight read_weight(const Label& label, nb::handle object);

}  // namespace tilepipe::python
