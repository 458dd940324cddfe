// Questions about the memory that a strided view covers. Its elements have 16 bits unless a size is
// given.
#pragma once

#include "core/chain.hpp"

namespace tilepipe {

inline bool is_empty(const ConstMatrix& view) {
  return view.rows == 0 || view.columns == 0;
}

inline ConstMatrix as_row(const ConstVector& vector) {
  return {vector.data, 1, vector.size, 0, vector.stride};
}

/// One row of 16-bit elements from the first byte of `count` views, `stride` apart, to their last.
ConstMatrix extent_of(const ConstMatrix& view, std::int64_t element_bytes, std::int64_t count = 1,
                      std::int64_t stride = 0);

inline const void* moved_by(const void* data, std::int64_t bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}

/// Both name the same elements in the same order.
bool is_same_view(const ConstMatrix& a, const ConstMatrix& b);

/// False only if the views share no element. Interleaved slices of one tensor are told apart.
bool may_overlap(const ConstMatrix& a, const ConstMatrix& b);

/// Two of the view's positions are one element.
bool overlaps_itself(const ConstMatrix& view);

/// Rows are contiguous, apart, and start at multiples of 16 bytes, as TMA and cuBLASLt need.
bool has_aligned_rows(const ConstMatrix& view, std::int64_t element_bytes = kElementBytes);

/// Each of `count` matrices that lie `stride` apart is aligned as the first one is.
inline bool is_aligned_stack(std::int64_t count, std::int64_t stride, std::int64_t element_bytes) {
  return count == 1 || has_aligned_rows({nullptr, count, 1, stride}, element_bytes);
}

/// The distance between the views, and that of eight of their rows, can serve TMA as strides.
bool is_one_stride_apart(const ConstMatrix& a, const ConstMatrix& b);

}  // namespace tilepipe
