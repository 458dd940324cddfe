// Reads a torch.Tensor into the plain views that the library takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "arguments.hpp"
#include "tilepipe/quantize.hpp"

namespace tilepipe::python {

/// One argument's metadata. The caller keeps the tensor itself alive.
class Tensor {
 public:
  /// Throws TypeError unless it is a dense BF16 or FP16 tensor, and ValueError unless it
  /// lies on the CPU or a GPU.
  explicit Tensor(const Argument& argument);
  /// The same for a tensor of any dtype, which the caller checks. dtype() means nothing then.
  struct AnyDType {};
  Tensor(const Argument& argument, AnyDType /*unused*/);

  [[nodiscard]] const Argument& argument() const { return argument_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] nb::handle object() const { return argument_.object; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] nb::object torch_dtype() const { return nb::getattr(object(), torch().dtype); }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool requires_grad() const;

  /// Throws unless this tensor has the dtype and the device of `other`.
  void require_like(const Tensor& other) const;
  void require_device_of(const Tensor& other) const;
  /// Throws unless it has the dtype and the device that a parallel block takes.
  void require_for_block(DType dtype, Device device) const;
  /// Throws unless all dimensions but the last are those of `x`.
  void require_leading_shape_of(const Tensor& x) const;
  /// Throws if a dimension repeats one element, as expand() makes it.
  void require_unexpanded() const;

  /// These throw for any other rank.
  [[nodiscard]] Matrices matrices() const;
  /// It also takes a matrix, as a stack of one.
  [[nodiscard]] Matrices stack() const;
  [[nodiscard]] Matrix matrix(
      std::string_view rule = "a weight must have two dimensions, [out, in]") const;
  [[nodiscard]] ConstVector vector() const;
  /// [..., width] as [tokens, width], or nothing if no single stride steps from token to token.
  [[nodiscard]] std::optional<Matrix> token_rows() const;

  /// This tensor's shape with `width` as the last dimension.
  [[nodiscard]] nb::object shape_with_width(std::int64_t width) const;

 private:
  [[nodiscard]] std::int64_t size(int dimension) const;
  [[nodiscard]] std::int64_t stride(int dimension) const;
  void read_view(const std::optional<nb::dlpack::dltensor>& described);
  void read_device();
  [[nodiscard]] nb::list shape_list() const;
  void read_storage();
  [[noreturn]] void refuse_shape(std::string_view rule) const;

  Argument argument_;
  /// From Python's attributes, or else null, and the two pointers serve.
  nb::object shape_;
  nb::object strides_;
  const std::int64_t* size_values_ = nullptr;
  const std::int64_t* stride_values_ = nullptr;
  int rank_ = 0;
  void* data_ = nullptr;
  DType dtype_ = DType::kBFloat16;
  Device device_;
};

}  // namespace tilepipe::python
