// Which format a checkpoint's weight has. Each weight is judged by its own tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/host_weight.hpp"
#include "checkpoint/quantization_config.hpp"
#include "checkpoint/tensor_store.hpp"

namespace tilepipe::checkpoint {

using Sizes = std::vector<std::uint64_t>;

/// A vector, a matrix or a stack, in any format. It must not outlive its store.
struct StoredWeight {
  /// As it would be if it were not quantised.
  Sizes shape;
  /// The names that belong to it, the values' first. Scales of its input are among them.
  std::vector<std::string> tensors;
  /// The format of the values, unless they are quantised.
  std::optional<StoredFloat> plain;
  /// Quantised values stay as they are, and others are rounded to the dtype.
  std::function<HostWeight(DType)> read;
  /// Its values, or INT4's scales, are FP16.
  bool is_half = false;
};

/// `name` is the one that it would have if it were not quantised. Reads only headers, and gives
/// nothing if the weight is absent. Throws FileError, naming the format, if that cannot be read.
std::optional<StoredWeight> find_weight(TensorStore& store, const std::string& name,
                                        const WordFormat& words);

/// With its sizes, and nothing in it yet.
HostWeight empty_weight(const std::string& name, const Sizes& shape);

/// How the names of a weight's other tensors start: "up_proj." for "up_proj.weight", and
/// "gate_up_proj_" for a stack of that name.
std::string stem_of(const std::string& name);

}  // namespace tilepipe::checkpoint
