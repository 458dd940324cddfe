// What `tilepipe selftest` runs: tables of checks. To test something else, make another suite.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device_set.hpp"
#include "measure/harness.hpp"
#include "model.hpp"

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

/// Many times a tile's time, so its readers must wait.
inline constexpr int kLateNs = 200'000;
inline constexpr Probe kLateTiles{.delayed_stage = 0, .delay_ns = kLateNs};

/// With biases and a residual.
inline BlockSpec gated_block(std::int64_t tokens, std::int64_t hidden, std::int64_t intermediate) {
  return {.shape = mlp_shape(tokens, hidden, intermediate, Activation::kSilu, /*gated=*/true),
          .biased = true,
          .residual = true};
}

/// In FP16, for widths that leave no row aligned.
inline BlockSpec odd_block(std::int64_t tokens, std::int64_t hidden, std::int64_t intermediate) {
  return {.dtype = DType::kFloat16,
          .shape = mlp_shape(tokens, hidden, intermediate, Activation::kGeluTanh, /*gated=*/false),
          .biased = true};
}

inline BlockSpec square_chain(std::int64_t tokens, std::int64_t width, int layers) {
  return Model{"", {width, width, Activation::kRelu}}.spec(tokens, layers);
}

inline BlockSpec mixture(std::int64_t tokens, std::int64_t hidden, std::int64_t intermediate,
                         int experts, int top_k) {
  return {.shape = gated_block(tokens, hidden, intermediate).shape,
          .biased = true,
          .experts = experts,
          .top_k = top_k};
}

/// Throws if the candidate's result is wrong, or it missed a deadline.
inline double checked_error(const Candidate& candidate) {
  const Measurement result = candidate.verify();
  check();
  result.require_passed();
  return result.error;
}

/// A function that gives what `make` returns. That is made when a check first asks for it, and goes
/// with the last copy of the function.
template <typename Make>
auto lazy(Make make) {
  return [ make, made = std::make_shared<std::optional<decltype(make())>>() ]() -> auto& {
    return *made ? **made : made->emplace(make());
  };
}

/// Every strategy of a parallel block.
Suite strategy_suite(const DeviceSet& devices, const Options& options);
/// The portable kernel under each scheduler, on a GPU.
Suite portable_suite(Device device, Options options);
/// Quantised weights in each recipe.
Suite quantized_suite(Device device, const Options& options);

}  // namespace tilepipe::cli
