// NVFP4 and MXFP4, whose codes every library stores as tilepipe reads them.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/stored_weight.hpp"

namespace tilepipe::checkpoint {

/// As find_weight(), for these formats only.
std::optional<StoredWeight> find_fp4(TensorStore& store, const std::string& name);

}  // namespace tilepipe::checkpoint
