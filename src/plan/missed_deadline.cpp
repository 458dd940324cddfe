#include "plan/missed_deadline.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace tilepipe {

std::optional<std::string> take_report(MissedDeadline& record) {
  if (observe(record.raised) == 0) return std::nullopt;
  const std::string piece =
      record.awaited_split < 0 ? "" : fmt::format("K piece {} of ", record.awaited_split);
  std::string text = fmt::format(
      "tile ({}, {}) of layer {} missed its deadline waiting for {}tile ({}, {}) of layer {} "
      "(expected signal {}, saw {}); the unfinished output holds NaN",
      record.row_tile, record.column_tile, record.layer, piece, record.row_tile,
      record.awaited_column_tile, record.awaited_layer, record.expected, record.seen);
  publish(record.raised, 0);
  return text;
}

std::uint64_t timeout_ns(double timeout_s) {
  return static_cast<std::uint64_t>(std::min(timeout_s * 1e9, 0x1p62));
}

}  // namespace tilepipe
