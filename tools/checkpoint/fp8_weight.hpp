#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/host_weight.hpp"
#include "checkpoint/tensor_store.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe::checkpoint {

/// An FP8 matrix of a checkpoint, or a stack of them, and its scales. Every method throws
/// FileError.
class Fp8Weight {
 public:
  /// Reads only headers. Nothing, unless the tensor is a matrix or a stack in E4M3 or E5M2.
  static std::optional<Fp8Weight> find(TensorStore& store, const std::string& name);

  /// The names of its scale, and of those that only serve to quantise its input.
  [[nodiscard]] std::vector<std::string> companions() const;
  /// Its bytes and scales as they are, but with FP32 for every scale whose recipe has that. Refuses
  /// a product of the two that is not finite in `dtype`.
  [[nodiscard]] HostWeight read(TensorStore& store, DType dtype) const;

 private:
  Fp8Weight(TensorStore& store, const std::string& name, Fp8Format format);

  [[nodiscard]] Recipe recipe_of(const SafetensorsFile& file) const;
  [[nodiscard]] std::vector<float> float_scales(const SafetensorsFile& file,
                                                const std::string& bytes) const;

  std::string name_;
  std::string scale_name_;
  std::vector<std::uint64_t> shape_;
  Fp8Format format_;
  Recipe recipe_ = {};
};

}  // namespace tilepipe::checkpoint
