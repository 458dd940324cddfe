#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/stored_weight.hpp"

namespace tilepipe::checkpoint {

/// Reads a block's tensors once all their headers have passed, so that a flaw is reported at once.
/// Every method throws FileError.
class TensorReader {
 public:
  TensorReader(TensorStore& store, WordFormat words) : store_(store), words_(std::move(words)) {}

  /// Empty if the weight is absent, which read() will report.
  Sizes shape_of(const std::string& name);
  /// The target must stay where it is until read().
  void want(const std::string& name, const Sizes& shape, HostWeight& target);
  /// For the router, whose values are not rounded. An empty name asks for nothing.
  void want(const std::string& name, const Sizes& shape, std::vector<float>& target);

  /// Only the wanted tensors and their scales may have these prefixes. Quantised weights stay as
  /// they are. The others are rounded to the result: `dtype`, or without one, FP16 if all are, and
  /// otherwise BF16.
  DType read(std::span<const std::string> prefixes, std::optional<DType> dtype);

 private:
  struct Wanted {
    std::string name;
    Sizes shape;
    std::optional<StoredWeight> stored;
    HostWeight* weight = nullptr;
    std::vector<float>* floats = nullptr;
  };

  void refuse_other_tensors(const std::string& prefix) const;
  void check_shape(const Wanted& tensor);
  std::vector<float> read_floats(const Wanted& tensor);

  TensorStore& store_;
  WordFormat words_;
  std::vector<Wanted> wanted_;
};

}  // namespace tilepipe::checkpoint
