#include "core/view.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/arithmetic.hpp"

namespace tilepipe {
namespace {

constexpr std::int64_t kStrideLimit = (std::int64_t{1} << 40) / kElementBytes;

std::int64_t first_element(const ConstMatrix& view) {
  return reinterpret_cast<std::intptr_t>(view.data) / kElementBytes;
}

// A dimension of size one is never stepped along, so its stride means nothing.
std::int64_t row_step(const ConstMatrix& view) {
  return view.rows > 1 ? view.row_stride : 0;
}
std::int64_t column_step(const ConstMatrix& view) {
  return view.columns > 1 ? view.column_stride : 0;
}

/// The length of an interval that holds all of the view's offsets, taken modulo `period`.
std::int64_t span_modulo(const ConstMatrix& view, std::int64_t period) {
  return 1 + (view.rows - 1) * (row_step(view) % period) +
         (view.columns - 1) * (column_step(view) % period);
}

bool apart_modulo(const ConstMatrix& a, const ConstMatrix& b, std::int64_t period) {
  const std::int64_t gap = ((first_element(b) - first_element(a)) % period + period) % period;
  return span_modulo(a, period) <= gap && span_modulo(b, period) <= period - gap;
}

std::int64_t end_element(const ConstMatrix& view) {
  return first_element(view) + 1 + (view.rows - 1) * row_step(view) +
         (view.columns - 1) * column_step(view);
}

}  // namespace

ConstMatrix extent_of(const ConstMatrix& view, std::int64_t element_bytes, std::int64_t count,
                      std::int64_t stride) {
  if (is_empty(view) || count == 0) return {};
  const std::int64_t last = (count - 1) * stride + (view.rows - 1) * view.row_stride +
                            (view.columns - 1) * view.column_stride;
  const std::int64_t lead = reinterpret_cast<std::intptr_t>(view.data) % kElementBytes;
  return {view.data, 1, ceil_div(lead + (last + 1) * element_bytes, kElementBytes)};
}

bool is_same_view(const ConstMatrix& a, const ConstMatrix& b) {
  return a.data == b.data && a.rows == b.rows && a.columns == b.columns &&
         row_step(a) == row_step(b) && column_step(a) == column_step(b);
}

bool may_overlap(const ConstMatrix& a, const ConstMatrix& b) {
  if (is_empty(a) || is_empty(b) || end_element(a) <= first_element(b) ||
      end_element(b) <= first_element(a)) {
    return false;
  }
  const std::array periods{row_step(a), column_step(a), row_step(b), column_step(b)};
  return std::none_of(periods.begin(), periods.end(), [&](std::int64_t period) {
    return period > 1 && apart_modulo(a, b, period);
  });
}

bool overlaps_itself(const ConstMatrix& view) {
  if (is_empty(view)) return false;
  if ((view.rows > 1 && view.row_stride == 0) || (view.columns > 1 && view.column_stride == 0)) {
    return true;
  }
  if (view.rows == 1 || view.columns == 1) return false;
  // The shortest step down that a step across can undo.
  const std::int64_t divisor = std::gcd(view.row_stride, view.column_stride);
  return view.column_stride / divisor < view.rows && view.row_stride / divisor < view.columns;
}

bool has_aligned_rows(const ConstMatrix& view, std::int64_t element_bytes) {
  return view.column_stride == 1 && view.row_stride >= view.columns &&
         view.row_stride < kStrideLimit && view.row_stride * element_bytes % 16 == 0 &&
         reinterpret_cast<std::intptr_t>(view.data) % 16 == 0;
}

bool is_one_stride_apart(const ConstMatrix& a, const ConstMatrix& b) {
  const std::int64_t distance = std::abs(first_element(a) - first_element(b));
  return a.row_stride == b.row_stride && a.row_stride < kStrideLimit / 8 && distance > 0 &&
         distance < kStrideLimit;
}

}  // namespace tilepipe
