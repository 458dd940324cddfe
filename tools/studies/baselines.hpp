// Launches of finished GEMMs: cuBLASLt's, which is loaded when first needed, and the library's.
#pragma once

#include <optional>

#include "lab.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe::studies {

/// c = a b, with the heuristic's first kernel. Only `b` may be column-major. FP32 is multiplied
/// in FP32, not in TF32. Throws DeviceError if cuBLASLt is not installed.
Launch cublas_product(const Lab& lab, WideType type, const ConstMatrix& a, const ConstMatrix& b,
                      const Matrix& c);

/// The same in BF16 on the library's kernel, as a chain of one layer. `scales` are of b's
/// transpose.
Launch library_product(const Lab& lab, const ConstMatrix& a, const ConstMatrix& b, const Matrix& c,
                       const std::optional<ConstScales>& scales = std::nullopt);

Launch library_mlp(const Lab& lab, const MlpArguments& arguments, bool pipelined);

}  // namespace tilepipe::studies
