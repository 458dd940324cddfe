#include "checkpoint/host_weight.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/four_bit.hpp"
#include "core/quantized_weight.hpp"
#include "core/scales.hpp"

namespace tilepipe::checkpoint {
namespace {

/// A 16-bit weight can be cut anywhere, as if each value were a block.
FormatTraits format_of(const HostWeight& weight) {
  return weight.kind ? traits(weight.kind->recipe)
                     : FormatTraits{.block_rows = 1, .block_columns = 1};
}

/// The kind with a scale for each row in place of the tensor's one, or else its own.
std::optional<Quantization> with_row_scales(const HostWeight& weight) {
  const FormatTraits own = format_of(weight);
  for (const Recipe recipe : kRecipes) {
    if (own.is_per_tensor() && traits(recipe).is_per_row() && traits(recipe).bits == own.bits)
      return Quantization{recipe, weight.kind->format};
  }
  return weight.kind;
}

/// Its format in other sizes, with nothing in it yet.
HostWeight like(const HostWeight& weight, std::int64_t count, std::int64_t rows,
                std::int64_t columns) {
  return {.name = weight.name,
          .count = count,
          .rows = rows,
          .columns = columns,
          .kind = weight.kind,
          .scale_type = weight.scale_type,
          .column_order = weight.column_order};
}

/// Gives a function the pointer to each array's member.
void for_each_array(const auto& function) {
  function(&HostWeight::values);
  function(&HostWeight::bytes);
  function(&HostWeight::scales);
  function(&HostWeight::secondary);
}

/// A rectangle of a dense matrix, which may reach past its edges.
struct Cutout {
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t columns;
};

/// The source has `columns` columns, and zeros beyond its edges.
template <typename Value>
std::vector<Value> cut_out(const std::vector<Value>& source, std::int64_t columns, Cutout part) {
  std::vector<Value> result(part.rows * part.columns);
  const std::int64_t rows = std::min(part.rows, std::ssize(source) / columns - part.first_row);
  for (std::int64_t row = 0; row < rows; ++row) {
    std::copy_n(source.begin() + (part.first_row + row) * columns, std::min(columns, part.columns),
                result.begin() + row * part.columns);
  }
  return result;
}

HostWeight cut_out(const HostWeight& weight, Cutout part) {
  HostWeight result = like(weight, 1, part.rows, part.columns);
  if (!weight.kind) {
    result.values = cut_out(weight.values, weight.columns, part);
    return result;
  }
  const Recipe recipe = weight.kind->recipe;
  const FormatTraits format = traits(recipe);
  const std::int64_t size = format.scale_bytes(weight.scale_type);
  const std::int64_t groups = scale_grid(recipe, weight.rows, weight.columns).columns;
  const ScaleGrid grid = scale_grid(recipe, part.rows, part.columns);
  result.bytes = cut_out(weight.bytes, weight.view_at(nullptr).columns,
                         {part.first_row, part.rows, result.view_at(nullptr).columns});
  result.scales = cut_out(weight.scales, groups * size,
                          {part.first_row >> format.row_shift(), grid.rows, grid.columns * size});
  if (weight.secondary.empty()) return result;
  const std::int64_t row_bytes = std::ssize(weight.secondary) / weight.rows;
  result.secondary =
      cut_out(weight.secondary, row_bytes,
              {part.first_row, part.rows, format.has_global_scale ? row_bytes : grid.columns});
  return result;
}

/// Repeats the tensor's one scale for each row.
void spread_over_rows(HostWeight& weight) {
  const std::vector<std::uint8_t> scale = weight.scales;
  for (std::int64_t row = 1; row < weight.rows; ++row) {
    weight.scales.insert(weight.scales.end(), scale.begin(), scale.end());
  }
  weight.kind = with_row_scales(weight);
}

}  // namespace

Matrices HostWeight::view_at(void* data) const {
  return {data, count, rows, columns / format_of(*this).values_per_byte()};
}

Scales HostWeight::scales_at(void* data, void* secondary_data) const {
  Scales result{
      .recipe = kind->recipe, .format = kind->format, .data = data, .scale_type = scale_type};
  if (!secondary.empty()) result.secondary.data = secondary_data;
  if (format_of(*this).has_global_scale) result.secondary.row_stride = 1;
  return with_strides(result, view_at(nullptr));
}

void set_global_scales(HostWeight& weight, std::span<const float> scales) {
  weight.secondary.resize(weight.count * weight.rows * sizeof(float));
  for (std::int64_t row = 0; row < weight.count * weight.rows; ++row)
    std::memcpy(&weight.secondary[row * sizeof(float)], &scales[row / weight.rows], sizeof(float));
}

bool can_transpose(const HostWeight& weight) {
  return format_of(weight).block_rows == format_of(weight).block_columns;
}

bool can_halve(const HostWeight& weight) {
  return format_of(weight).block_rows == kWhole ||
         weight.rows / 2 % format_of(weight).block_rows == 0;
}

bool can_reorder_rows(const HostWeight& weight) {
  return format_of(weight).block_rows == 1;
}

bool can_stack(std::span<const HostWeight> weights) {
  return std::ranges::all_of(weights, [&](const HostWeight& weight) {
    return with_row_scales(weight) == with_row_scales(weights.front()) &&
           weight.scale_type == weights.front().scale_type && weight.column_order.empty();
  });
}

HostWeight transposed(const HostWeight& weight) {
  HostWeight result{weight.name, 1, weight.columns, weight.rows, weight.kind};
  result.values = transposed(weight.values, {weight.rows, weight.columns});
  result.bytes = transposed(weight.bytes, {weight.rows, weight.columns});
  if (weight.kind) {
    result.scales =
        transposed(weight.scales, scale_grid(weight.kind->recipe, weight.rows, weight.columns),
                   format_of(weight).scale_bytes());
  }
  return result;
}

std::array<HostWeight, 2> halves(const HostWeight& weight) {
  const std::int64_t rows = weight.rows / 2;
  return {cut_out(weight, {0, rows, weight.columns}),
          cut_out(weight, {rows, rows, weight.columns})};
}

HostWeight padded(const HostWeight& weight, std::int64_t rows, std::int64_t columns) {
  return cut_out(weight, {0, rows, columns});
}

void reorder_rows(HostWeight& weight, std::span<const std::int32_t> order) {
  for_each_array([&](auto member) {
    const auto source = weight.*member;
    const std::int64_t size = std::ssize(source) / std::ssize(order);
    auto target = (weight.*member).begin();
    for (const std::int32_t row : order)
      target = std::copy_n(source.begin() + row * size, size, target);
  });
}

std::vector<HostWeight> unstacked(const HostWeight& stack) {
  std::vector<HostWeight> matrices;
  matrices.reserve(stack.count);
  for (std::int64_t index = 0; index < stack.count; ++index) {
    HostWeight& matrix = matrices.emplace_back(like(stack, 1, stack.rows, stack.columns));
    for_each_array([&](auto member) {
      const auto& all = stack.*member;
      const std::int64_t size = std::ssize(all) / stack.count;
      (matrix.*member).assign(all.begin() + index * size, all.begin() + (index + 1) * size);
    });
  }
  return matrices;
}

HostWeight stacked(std::span<HostWeight> weights, int group) {
  const auto is_per_row = [](const HostWeight& each) { return format_of(each).is_per_row(); };
  if (group > 1 || std::ranges::any_of(weights, is_per_row)) {
    for (HostWeight& weight : weights) {
      if (format_of(weight).is_per_tensor()) spread_over_rows(weight);
    }
  }
  const HostWeight& first = weights.front();
  if (!std::ranges::all_of(weights, [](auto& each) { return each.secondary.empty(); })) {
    for (HostWeight& weight : weights) {
      if (!weight.secondary.empty()) continue;
      weight.secondary.assign(weight.scales.size() / fp8::bytes_of(weight.scale_type),
                              four_bit::kMiddleCode);
    }
  }
  HostWeight all = like(first, std::ssize(weights) / group, group * first.rows, first.columns);
  for_each_array([&](auto member) {
    auto& target = all.*member;
    target.reserve(weights.size() * (first.*member).size());
    for (HostWeight& weight : weights) {
      const auto taken = std::move(weight.*member);
      target.insert(target.end(), taken.begin(), taken.end());
    }
  });
  return all;
}

}  // namespace tilepipe::checkpoint
