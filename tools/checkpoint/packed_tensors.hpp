// What the readers of the 4-bit formats share.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/stored_weight.hpp"

namespace tilepipe::checkpoint {

/// The tensors that make up one weight. Every method throws FileError.
class PackedTensors {
 public:
  PackedTensors(TensorStore& store, std::string weight)
      : store_(&store), name_(std::move(weight)) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Without a dtype if there is no such tensor.
  [[nodiscard]] TensorInfo info(const std::string& tensor) const;
  /// Each of its sizes must be at least 1, and small enough to multiply.
  [[nodiscard]] Sizes shape(const std::string& tensor, std::size_t rank) const;
  void require(const std::string& tensor, std::initializer_list<std::string_view> dtypes,
               const Sizes& shape) const;
  /// `format` follows "as", and names the variant.
  [[noreturn]] void refuse(std::string_view format) const;
  /// Refuses a scale with which some code is not finite in `dtype`.
  void require_finite(HostWeight& weight, DType dtype) const;

  template <typename Value>
  [[nodiscard]] std::vector<Value> read(const std::string& tensor) const {
    const std::string bytes = store_->file_of(tensor).read_bytes(tensor);
    std::vector<Value> values(bytes.size() / sizeof(Value));
    if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(Value));
    return values;
  }

 private:
  TensorStore* store_;
  std::string name_;
};

}  // namespace tilepipe::checkpoint
