// Tuning by measurement. It happens only here, never inside a call.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tilepipe/experts.hpp"
#include "tilepipe/layer.hpp"

namespace tilepipe {

/// The times are microseconds per call, from one interleaved run of the finalists.
struct TuneReport {
  std::string backend;  ///< The winner's: "decode", "gemv", "hopper", "portable" or "cublaslt".
  std::string choice;   ///< The winner's plan or cuBLASLt candidates, in words.
  double tuned_us = 0;  ///< The winner's time, which is never above `untuned_us`.
  double untuned_us = 0;
  std::optional<double> hopper_us = std::nullopt;    ///< The best plan on sm_90, if any ran.
  std::optional<double> portable_us = std::nullopt;  ///< The portable kernel's best, if any ran.
  std::optional<double> cublaslt_us = std::nullopt;  ///< The best of cuBLASLt, if it could run.
  int candidates = 0;                                ///< How many were tried.
  std::vector<std::string> rejected = {};            ///< Those that failed or were wrong, and why.
  double elapsed_s = 0;
  std::string cache_file = {};   ///< Where the winner was saved; empty if it could not be.
  std::string cache_error = {};  ///< Why not. It then serves this process only.
};

inline constexpr double kDefaultTuneBudgetS = 5.0;

/// Finds the fastest way to run calls of this shape and token count on this kind of GPU. Later
/// calls take it, in this process and in any that starts afterwards. 16-bit, FP8, MXFP8 and 4-bit
/// weights each have winners of their own.
///
/// It measures on random data of its own, so it reads and writes none of the tensors and needs no
/// workspace. It blocks, usually for well under `budget_s`, and wants the GPU to itself.
/// `options.kernel` limits the search to one route. It throws InvalidArgument on the CPU, while
/// `execution.stream` is being captured, and with `max_sms`, `batch_invariant` or
/// `pipelined = false`. Also for weights that differ in precision, or that the route would
/// dequantise.
TuneReport tune(const MlpArguments& arguments, const Execution& execution,
                double budget_s = kDefaultTuneBudgetS);
TuneReport tune(const ChainArguments& arguments, const Execution& execution,
                double budget_s = kDefaultTuneBudgetS);
/// With more than 64 tokens each of its branches is tuned as the chain that it runs as, and the
/// report is the block's.
TuneReport tune(const LayerArguments& arguments, const Execution& execution,
                double budget_s = kDefaultTuneBudgetS);
/// It measures with a skewed random routing, and there is no cuBLASLt route to search.
TuneReport tune(const MoeArguments& arguments, const Execution& execution,
                double budget_s = kDefaultTuneBudgetS);

}  // namespace tilepipe
