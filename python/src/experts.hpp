// Reads the arguments of experts and their router.
#pragma once

#include "operands.hpp"
#include "tilepipe/layer.hpp"

namespace tilepipe::python {

/// The dtype of a `moe` whose x has scales, and nothing for any other.
std::optional<DType> dtype_beside_fp8_x(const Arguments& given);
/// All but `out`.
MoeArguments read_moe_arguments(Operands& operands, const Arguments& given);
/// All but the shared expert and its gate.
Moe read_moe_block(Operands& operands, const Arguments& given);

}  // namespace tilepipe::python
