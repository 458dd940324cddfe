// A checkpoint's tensor in host memory, and the rearrangements that change none of its values.
#pragma once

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

  /// These two describe its memory, or a copy of it, at `data`.
  [[nodiscard]] Matrices view_at(void* data) const { return {data, count, rows, columns}; }
  [[nodiscard]] Scales scales_at(void* data) const;
};

/// Whether it can be transposed, or cut into halves, without a block of scales changing its values.
bool can_transpose(const HostWeight& weight);
bool can_halve(const HostWeight& weight);
/// Whether one kind of scale can serve them all.
bool can_stack(std::span<const HostWeight> weights);

/// These three take one matrix.
HostWeight transposed(const HostWeight& weight);
/// The upper rows and the lower ones.
std::array<HostWeight, 2> halves(const HostWeight& weight);
/// With zeros added below and to the right.
HostWeight padded(const HostWeight& weight, std::int64_t rows, std::int64_t columns);

/// Each matrix of the stack.
std::vector<HostWeight> unstacked(const HostWeight& stack);
/// Puts each `group` of these matrices, of one shape, one below the other, and stacks the results.
/// With block scales, all but a group's last must end on a whole block. It frees them as it goes.
HostWeight stacked(std::span<HostWeight> weights, int group);

}  // namespace tilepipe::checkpoint
