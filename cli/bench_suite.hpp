// What `tilepipe bench` measures, apart from how it is shown.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/testbed.hpp"
#include "plan/plan.hpp"
#include "problem.hpp"
#include "tune/random_block.hpp"
#include "tune/tuner.hpp"

namespace tilepipe::cli {

/// One way of running one cell.
struct Measurement {
  std::string backend;  ///< "cpu", "hopper", "portable" or "cublaslt".
  std::string choice;   ///< The plan, or cuBLASLt's candidates.
  std::optional<Plan> plan = std::nullopt;
  bool tuned = false;
  double latency_us = 0;
  double relative_error = 0;
  double error_limit = 0;
  bool dequantizes = false;
};

/// One model at one token count. Without a GPU there is neither a baseline nor a floor.
struct Cell {
  Model model;
  std::int64_t tokens = 0;
  std::optional<double> floor_us = std::nullopt;
  std::optional<Measurement> cublaslt = std::nullopt;  ///< Always on 16-bit weights.
  Measurement unpipelined = {};
  Measurement tilepipe = {};
};

BlockSpec spec_of(const Model& model, DType dtype, std::int64_t tokens);

/// Its 16-bit twin for cuBLASLt, if it is quantised and on a GPU.
std::optional<RandomBlock> baseline_block(Device device, const BlockSpec& spec);

/// The fastest of cuBLASLt's candidates for each GEMM.
Contender best_of_cublaslt(Testbed& testbed, const Options& options);

/// Every model at every token count, each cell from one interleaved run of this many rounds.
std::vector<Cell> measure_suite(const Problem& problem, int rounds);

}  // namespace tilepipe::cli
