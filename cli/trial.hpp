// Runs a block, checks it and times it.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>

#include "api/dispatch.hpp"
#include "api/ragged_testbed.hpp"
#include "core/chain.hpp"
#include "problem.hpp"
#include "progress.hpp"

namespace tilepipe::cli {

struct Trial {
  DType dtype = DType::kBFloat16;
  std::int64_t tokens = 0;
  Route route = {};
  double error = 0;
  double error_limit = 0;
  double latency_us = 0;
  /// Each call dequantises weights before it multiplies them.
  bool dequantizes = false;

  [[nodiscard]] bool passed() const { return error < error_limit; }
};

inline constexpr int kTrialSteps = 3;

/// Checks the first chain, and times them all in turn. They differ only in their weights.
Trial run_trial(const Problem& problem, std::span<const Chain> chains, Progress& progress);
/// The same for experts. Building the testbed is the first of the steps.
Trial run_trial(const Problem& problem, DType dtype, ExpertTestbed& testbed, Progress& progress);

/// Such as "hopper, tuned" or "cublaslt, dequantising".
std::string describe_backend(std::string_view backend, bool tuned, bool dequantizes);
/// "3.10e-03 against FP32 (limit 8.0e-03): ok".
std::string describe_error(const Trial& trial);
/// The message with which a verb fails if the trial did not pass.
std::string explain_failure(const Trial& trial);
nlohmann::ordered_json to_json(const Trial& trial);

}  // namespace tilepipe::cli
