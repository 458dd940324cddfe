// A checkpoint's tensor in host memory, and the rearrangements that change none of its values.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/quantization.hpp"

namespace tilepipe::checkpoint {

/// A stack of matrices with dense rows. A bias is one row.
struct HostWeight {
  std::string name = {};
  std::int64_t count = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// With a kind it has `bytes` and `scales`, and otherwise `values`.
  std::optional<Quantization> kind = std::nullopt;
  std::vector<std::uint16_t> values = {};
  std::vector<std::uint8_t> bytes = {};
  /// The bytes of each matrix's scale_grid(), in dense rows.
  std::vector<std::uint8_t> scales = {};
  /// NVFP4's global scale for each row, or INT4's zero points if it has any.
  std::vector<std::uint8_t> secondary = {};
  WideType scale_type = WideType::kFloat32;
  /// With activation order, the input that each column multiplies. Otherwise empty.
  std::vector<std::int32_t> column_order = {};

  /// These two describe its memory, or a copy of it.
  [[nodiscard]] Matrices view_at(void* data) const;
  [[nodiscard]] Scales scales_at(void* data, void* secondary_data) const;
};

/// Gives each row its matrix's.
void set_global_scales(HostWeight& weight, std::span<const float> scales);

/// An element of the matrix is `size` values.
template <typename Value>
std::vector<Value> transposed(const std::vector<Value>& source, ScaleGrid sizes, int size = 1) {
  std::vector<Value> result(source.size());
  for (std::int64_t index = 0; index < std::ssize(source) / size; ++index) {
    const std::int64_t target = index % sizes.columns * sizes.rows + index / sizes.columns;
    std::copy_n(source.begin() + index * size, size, result.begin() + target * size);
  }
  return result;
}

/// Whether it can be transposed, or cut into halves, without a block of scales changing its values.
bool can_transpose(const HostWeight& weight);
bool can_halve(const HostWeight& weight);
bool can_reorder_rows(const HostWeight& weight);
/// Whether one kind of scale can serve them all.
bool can_stack(std::span<const HostWeight> weights);

/// These take one matrix.
HostWeight transposed(const HostWeight& weight);
/// The upper rows and the lower ones.
std::array<HostWeight, 2> halves(const HostWeight& weight);
/// With zeros added below and to the right.
HostWeight padded(const HostWeight& weight, std::int64_t rows, std::int64_t columns);
/// Row i becomes what row order[i] was. Of a bias, it moves the values.
void reorder_rows(HostWeight& weight, std::span<const std::int32_t> order);

/// Each matrix of the stack.
std::vector<HostWeight> unstacked(const HostWeight& stack);
/// Puts each `group` of these matrices, of one shape, one below the other, and stacks the results.
/// With block scales, all but a group's last must end on a whole block. It frees them as it goes.
HostWeight stacked(std::span<HostWeight> weights, int group);

}  // namespace tilepipe::checkpoint
