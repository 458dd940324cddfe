// Questions about the memory that a strided view covers.
#pragma once

#include "tilepipe/types.hpp"

namespace tilepipe {

inline bool is_empty(const ConstMatrix& view) {
  return view.rows == 0 || view.columns == 0;
}

inline ConstMatrix as_row(const ConstVector& vector) {
  return {vector.data, 1, vector.size, 0, vector.stride};
}

/// Both name the same elements in the same order.
bool is_same_view(const ConstMatrix& a, const ConstMatrix& b);

/// False only if the views share no element. Interleaved slices of one tensor are told apart.
bool may_overlap(const ConstMatrix& a, const ConstMatrix& b);

/// Two of the view's positions are one element.
bool overlaps_itself(const ConstMatrix& view);

/// Rows are contiguous, apart, and start at multiples of 16 bytes, as TMA and cuBLASLt need.
bool has_aligned_rows(const ConstMatrix& view);

/// The distance between the views, and that of eight of their rows, can serve TMA as strides.
bool is_one_stride_apart(const ConstMatrix& a, const ConstMatrix& b);

}  // namespace tilepipe
