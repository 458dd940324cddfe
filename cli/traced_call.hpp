// Runs a block with every task's times recorded, under the conditions in which `bench` times it.
#pragma once

#include "problem.hpp"
#include "trial.hpp"
#include "tune/trace.hpp"

namespace tilepipe::cli {

/// The traced call is the last of this long a run, so the clocks are up and the stream is busy.
inline constexpr double kRunUpUs = 20e3;

struct TracedCall {
  /// Its error is the traced call's, and its latency that of calls without a trace.
  Trial trial;
  double traced_latency_us = 0;
  Trace trace = {};
};

/// Only tilepipe's own kernel has tasks, so a tuned choice of cuBLASLt is passed over. Throws
/// InvalidArgument for a problem that has none.
Options options_to_trace(const Problem& problem);

/// The kernel to name so that the problem runs on one of ours.
Kernel own_kernel_of(const Problem& problem);

/// The records that come first if the launch quantises its input. Their tasks have no tiles and
/// are not traced, so their time counts as ramp.
std::size_t row_pass_records(const Schedule& launch);

/// The SMs that a call may use. On the CPU, only the threads that had a task count.
int usable_workers(const Problem& problem);

/// Traces the problem's first model at its first token count, on random data.
TracedCall trace_call(const Problem& problem);

}  // namespace tilepipe::cli
