#include "checkpoint/host_weight.hpp"

#include <algorithm>
#include <utility>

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
  HostWeight result{weight.name, 1, part.rows, part.columns, weight.kind};
  if (!weight.kind) {
    result.values = cut_out(weight.values, weight.columns, part);
    return result;
  }
  const Recipe recipe = weight.kind->recipe;
  const std::int64_t size = bytes_per_scale(recipe);
  const ScaleGrid grid = scale_grid(recipe, part.rows, part.columns);
  result.bytes = cut_out(weight.bytes, weight.columns, part);
  result.scales =
      cut_out(weight.scales, scale_grid(recipe, weight.rows, weight.columns).columns * size,
              {part.first_row >> fp8::shifts_of(recipe).row_shift, grid.rows, grid.columns * size});
  return result;
}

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

/// Repeats the tensor's one scale for each row.
void spread_over_rows(HostWeight& weight) {
  const std::vector<std::uint8_t> scale = weight.scales;
  for (std::int64_t row = 1; row < weight.rows; ++row) {
    weight.scales.insert(weight.scales.end(), scale.begin(), scale.end());
  }
  weight.kind = with_row_scales(weight);
}

}  // namespace

Scales HostWeight::scales_at(void* data) const {
  const ScaleGrid grid = scale_grid(kind->recipe, rows, columns);
  return {kind->recipe, kind->format, data, grid.columns, 1, grid.rows * grid.columns};
}

bool can_transpose(const HostWeight& weight) {
  return format_of(weight).block_rows == format_of(weight).block_columns;
}

bool can_halve(const HostWeight& weight) {
  return format_of(weight).block_rows == kWhole ||
         weight.rows / 2 % format_of(weight).block_rows == 0;
}

bool can_stack(std::span<const HostWeight> weights) {
  return std::ranges::all_of(weights, [&](const HostWeight& weight) {
    return with_row_scales(weight) == with_row_scales(weights.front());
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

std::vector<HostWeight> unstacked(const HostWeight& stack) {
  std::vector<HostWeight> matrices;
  matrices.reserve(stack.count);
  for (std::int64_t index = 0; index < stack.count; ++index) {
    const auto share = [&](const auto& all) {
      const std::int64_t size = std::ssize(all) / stack.count;
      return std::vector(all.begin() + index * size, all.begin() + (index + 1) * size);
    };
    matrices.push_back({stack.name, 1, stack.rows, stack.columns, stack.kind, share(stack.values),
                        share(stack.bytes), share(stack.scales)});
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
  HostWeight all{first.name, std::ssize(weights) / group, group * first.rows, first.columns,
                 first.kind};
  const auto gather = [&](auto member) {
    auto& target = all.*member;
    target.reserve(weights.size() * (first.*member).size());
    for (HostWeight& weight : weights) {
      const auto taken = std::move(weight.*member);
      target.insert(target.end(), taken.begin(), taken.end());
    }
  };
  gather(&HostWeight::values);
  gather(&HostWeight::bytes);
  gather(&HostWeight::scales);
  return all;
}

}  // namespace tilepipe::checkpoint
