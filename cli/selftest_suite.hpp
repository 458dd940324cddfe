// What `tilepipe selftest` runs: tables of checks. To test something else, make another suite.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "device_set.hpp"

namespace tilepipe::cli {

struct Verdict {
  double relative_error = 0;
  /// If set, the check did not run.
  std::string why_skipped = {};
  /// If set, what ran is not what was asked for.
  std::string fallback_reason = {};
  std::optional<double> latency_us = std::nullopt;
};

struct Check {
  std::string row;     ///< The conditions, such as "graph replays".
  std::string column;  ///< What is under test, such as a strategy.
  /// It fails by throwing.
  std::function<Verdict()> run;
};

struct Suite {
  std::string name;
  DeviceSet devices;
  /// They run in this order.
  std::vector<Check> checks = {};
};

/// Every strategy of a parallel block.
Suite strategy_suite(const DeviceSet& devices, const Options& options);
/// The portable kernel under each scheduler, on a GPU.
Suite portable_suite(Device device, Options options);
/// FP8 and MXFP8 weights in each recipe.
Suite quantized_suite(Device device, const Options& options);

}  // namespace tilepipe::cli
