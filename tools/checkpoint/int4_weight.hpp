// INT4 in words of 32 bits, as AWQ, GPTQ and compressed-tensors store it.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/stored_weight.hpp"

namespace tilepipe::checkpoint {

/// As find_weight(), for these formats only.
std::optional<StoredWeight> find_int4(TensorStore& store, const std::string& name,
                                      const WordFormat& format);

}  // namespace tilepipe::checkpoint
