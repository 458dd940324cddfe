#include "plan/missed_deadline.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "plan/links.hpp"

namespace tilepipe {

namespace {

std::string describe_failure(const MissedDeadline& record) {
  const std::string other =
      record.awaited_rank < 0 ? "the other ranks" : fmt::format("rank {}", record.awaited_rank);
  const char* const what =
      record.awaited == MissedDeadline::Awaited::kRank ? "missed its deadline waiting for"
      : record.awaited == MissedDeadline::Awaited::kTokenCount
          ? "was called with a different token count than"
          : "was in a different call (another block, x or residual, or one call was refused) than";
  return fmt::format(
      "rank {} {} {}; every call fails until all ranks build the block again, or for layer and "
      "ParallelMoe make a new group",
      record.device, what, other);
}

std::string describe_wait(const MissedDeadline& record) {
  if (record.awaited == MissedDeadline::Awaited::kLink) {
    return fmt::format(
        "tile ({}, {}) of stage {} on device {} missed its deadline waiting for another device's "
        "tile at token {}, column {}",
        record.row_tile, record.column_tile, record.layer, record.device,
        record.row_tile * kTileRows, record.awaited_column_tile * kLinkColumns);
  }
  if (record.awaited == MissedDeadline::Awaited::kNorm) {
    return fmt::format(
        "tile ({}, {}) of layer {} missed its deadline waiting for the norm or the "
        "quantisation of its tokens",
        record.row_tile, record.column_tile, record.layer);
  }
  const std::string piece =
      record.awaited_split < 0 ? "" : fmt::format("K piece {} of ", record.awaited_split);
  return fmt::format(
      "tile ({}, {}) of layer {} missed its deadline waiting for {}tile ({}, {}) of layer {}",
      record.row_tile, record.column_tile, record.layer, piece, record.row_tile,
      record.awaited_column_tile, record.awaited_layer);
}

}  // namespace

std::optional<std::string> take_report(MissedDeadline& record) {
  if (observe(record.raised) == 0) return std::nullopt;
  std::string text =
      record.awaited >= MissedDeadline::Awaited::kRank
          ? describe_failure(record)
          : fmt::format("{} (expected signal {}, saw {}); the unfinished output holds NaN",
                        describe_wait(record), record.expected, record.seen);
  publish(record.raised, 0);
  return text;
}

std::uint64_t timeout_ns(double timeout_s) {
  return static_cast<std::uint64_t>(std::min(timeout_s * 1e9, 0x1p62));
}

std::uint64_t timeout_ns(const Execution& execution) {
  return timeout_ns(execution.options.timeout_s.value_or(
      execution.device.is_cpu() ? kLongTimeoutS : kLaunchTimeoutS));
}

}  // namespace tilepipe
