// What `tilepipe bench` measures on several devices, apart from how it is shown.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench_suite.hpp"
#include "parallel_problem.hpp"

namespace tilepipe::cli {

struct StrategyMeasurement {
  Strategy strategy = Strategy::kPipeline;
  /// Another strategy after a fallback.
  Strategy ran_as = strategy;
  std::string fallback_reason = {};
  int micro_batches = 1;
  double latency_us = 0;
  double relative_error = 0;
};

/// One model at one token count on one set of devices, from one interleaved run.
struct Race {
  const DeviceSet* devices = nullptr;
  Model model = {};
  std::int64_t tokens = 0;
  double error_limit = 0;
  /// cuBLASLt on the whole of the first GPU, with 16-bit weights.
  std::optional<Measurement> one_device = std::nullopt;
  std::vector<StrategyMeasurement> strategies = {};

  /// The share of the rival's latency that `pipeline` saves. It is negative where that is slower.
  [[nodiscard]] double cut_against(Strategy rival) const;
};

/// By set of devices, then model, then token count. The races point into `problem`.
std::vector<Race> run_races(const ParallelProblem& problem, int rounds);

}  // namespace tilepipe::cli
