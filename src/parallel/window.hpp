#pragma once

#include <cstddef>
#include <type_traits>

#include "plan/parallel_plan.hpp"

namespace tilepipe {

/// Some rows and columns of a Matrix or a ConstMatrix with elements of any size.
template <typename View>
View window_of(const View& view, Span rows, Span columns, std::int64_t element_bytes) {
  using Byte = std::conditional_t<std::is_same_v<View, Matrix>, std::byte, const std::byte>;
  const std::int64_t first = rows.begin * view.row_stride + columns.begin * view.column_stride;
  return {static_cast<Byte*>(view.data) + first * element_bytes, rows.size(), columns.size(),
          view.row_stride, view.column_stride};
}

}  // namespace tilepipe
