// Parts of a view, and views that are parts of one.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "core/view.hpp"

namespace tilepipe {

/// `View` is a Matrix or a ConstMatrix.
template <typename View>
View rows_of(View view, std::int64_t first, std::int64_t count) {
  using Element =
      std::conditional_t<std::is_same_v<View, Matrix>, std::uint16_t, const std::uint16_t>;
  view.data = static_cast<Element*>(view.data) + first * view.row_stride;
  view.rows = count;
  return view;
}

inline Matrix columns_of(Matrix view, std::int64_t first, std::int64_t count) {
  view.data = static_cast<std::uint16_t*>(view.data) + first * view.column_stride;
  view.columns = count;
  return view;
}

/// Both as one aligned matrix, if the rows of `second` continue those of `first`.
inline std::optional<ConstMatrix> merge_rows(const ConstMatrix& first, const ConstMatrix& second) {
  ConstMatrix both = first;
  both.rows += second.rows;
  const bool merges = is_same_view(rows_of(both, first.rows, second.rows), second) &&
                      (has_aligned_rows(both) || has_aligned_rows(both.transposed()));
  return merges ? std::optional(both) : std::nullopt;
}

}  // namespace tilepipe
