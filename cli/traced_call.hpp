// Runs a block with every task's times recorded, under the conditions in which `bench` times it.
#pragma once

#include "problem.hpp"
#include "trial.hpp"
#include "tune/trace.hpp"

namespace tilepipe::cli {

struct TracedCall {
  /// Its error is the traced call's, and its latency that of calls without a trace.
  Trial trial;
  double traced_latency_us = 0;
  Trace trace = {};
};

/// Traces the problem's first model at its first token count, on random data.
TracedCall trace_call(const Problem& problem);

}  // namespace tilepipe::cli
