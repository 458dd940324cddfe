// The memory of one measured problem: random operands, or a checkpoint's.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/buffer.hpp"
#include "core/quantization.hpp"
#include "core/shape.hpp"

namespace tilepipe {

inline constexpr float kBiasScale = 0.25F;

/// Roughly normal values times `scale`, the same for one seed on every device.
void fill_random(Device device, DType dtype, const Buffer& buffer, float scale, std::uint32_t seed);

struct StoredWeights {
  ConstMatrices view;
  std::optional<ConstScales> scales = std::nullopt;

  [[nodiscard]] ConstMatrix first() const {
    return {view.data, view.rows, view.columns, view.row_stride, view.column_stride};
  }
};

/// Copies share the memory. Random operands are aligned and padded, so no call has to copy them.
struct Operands {
  Device device;
  DType dtype = DType::kBFloat16;
  std::vector<Buffer> inputs = {};
  Buffer output = {};

  ConstMatrix random(std::int64_t rows, std::int64_t columns, float scale = 1);
  /// `count` weights of `rows` rows for the layer, which keep the size of a token. Quantised blocks
  /// differ in size, so that a wrong scale shows.
  StoredWeights random_weights(const LayerShape& layer, std::int64_t count, std::int64_t rows,
                               const std::optional<Quantization>& kind = std::nullopt);
  Matrix allocate_output(std::int64_t rows, std::int64_t columns, std::int64_t row_stride);

  void* upload(std::span<const std::byte> bytes);
  template <typename Value>
  void* upload(const std::vector<Value>& values) {
    return upload(std::as_bytes(std::span(values)));
  }
};

/// The row stride of a random operand.
std::int64_t padded_columns(std::int64_t columns);

}  // namespace tilepipe
