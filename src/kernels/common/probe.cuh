#pragma once

#include "kernels/ptx/basics.cuh"
#include "plan/probe.hpp"
#include "tilepipe/device/signal.hpp"

namespace tilepipe::kernels {

/// Call from a whole warp.
TILEPIPE_DEVICE void delay_if_probed(const Probe& probe, int stage, int ticket) {
  if (!probe.delays(stage, ticket)) return;
  const std::uint64_t start_ns = now_ns();
  while (ptx::uniform(static_cast<std::int64_t>(now_ns() - start_ns) < probe.delay_ns)) {
    __nanosleep(200);
  }
}

}  // namespace tilepipe::kernels
