// The plain values that describe a call: number formats, activations, devices and views.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

namespace tilepipe {

/// The format of every tensor in a call. Sums are always FP32.
enum class DType : std::uint8_t { kBFloat16, kFloat16 };

enum class Activation : std::uint8_t { kIdentity, kRelu, kRelu2, kGelu, kGeluTanh, kSilu };

/// Changes act(gate) * up into act(alpha * g) / alpha * (u + up_offset), where g is the gate capped
/// at `limit` and u is up kept within `limit` of zero.
struct GateClamp {
  float limit = std::numeric_limits<float>::infinity();
  float alpha = 1;
  float up_offset = 0;

  friend bool operator==(const GateClamp&, const GateClamp&) = default;
};

/// Where a call's tensors lie, and so where it runs.
struct Device {
  int gpu = -1;  ///< A CUDA device ordinal, or -1 for the CPU.

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int ordinal = 0) { return {ordinal}; }
  [[nodiscard]] constexpr bool is_cpu() const { return gpu < 0; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// A read-only view of a matrix. Strides count elements and are never negative.
struct ConstMatrix {
  const void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;

  [[nodiscard]] constexpr ConstMatrix transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
  friend bool operator==(const ConstMatrix&, const ConstMatrix&) = default;
};

/// A writable view of a matrix.
struct Matrix {
  void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;

  // NOLINTNEXTLINE(google-explicit-constructor): as implicit as T* to const T*.
  constexpr operator ConstMatrix() const {
    return {data, rows, columns, row_stride, column_stride};
  }
  friend bool operator==(const Matrix&, const Matrix&) = default;
};

/// A read-only view of a vector.
struct ConstVector {
  const void* data = nullptr;
  std::int64_t size = 0;
  std::int64_t stride = 1;

  friend bool operator==(const ConstVector&, const ConstVector&) = default;
};

/// Scratch memory on the call's device. It may hold anything, and serves one call at a time.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// "bf16" or "fp16".
std::string_view name(DType dtype);
/// In lower case, such as "gelu_tanh".
std::string_view name(Activation activation);

/// The inverses of name(). They throw InvalidArgument, which lists the known names.
DType parse_dtype(std::string_view text);
Activation parse_activation(std::string_view text);

}  // namespace tilepipe
