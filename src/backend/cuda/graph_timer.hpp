// Times calls by replaying them from CUDA graphs. No CUDA types appear here.
#pragma once

#include <functional>
#include <memory>

#include "tilepipe/operations.hpp"

namespace tilepipe::gpu {

/// A stream with its events, and the measured time of the tiny kernel that parts timed calls.
class GraphTimer;

std::shared_ptr<GraphTimer> make_graph_timer(int ordinal, bool in_lockstep);

/// Captures call(stream, 0) to call(stream, calls - 1), with the GPU current, and runs them. The
/// result replays them for about the microseconds that it is given, and returns those of one call.
std::function<double(double)> record_graph(const std::shared_ptr<GraphTimer>& timer, int calls,
                                           const std::function<void(CUstream_st*, int)>& call);

bool is_capturing(int ordinal, CUstream_st* stream);

}  // namespace tilepipe::gpu
