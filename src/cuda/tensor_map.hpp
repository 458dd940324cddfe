#pragma once

#include <cuda.h>

#include "tilepipe/types.hpp"

namespace tilepipe::gpu {

/// Describes a 16-bit matrix with aligned rows to TMA. A box of 64 columns is swizzled in shared
/// memory; a narrower one is dense.
CUtensorMap make_tensor_map(const ConstMatrix& matrix, int box_rows, int box_columns);

}  // namespace tilepipe::gpu
