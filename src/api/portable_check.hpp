// The portable kernel is built for GPUs on which it has never run, so each GPU checks it first.
#pragma once

#include <optional>

#include "plan/probe.hpp"
#include "tilepipe/options.hpp"
#include "tilepipe/types.hpp"

namespace tilepipe {

/// Runs a small block, experts and groups in both number formats, and returns the worst relative
/// error against FP32. It takes a stream of its own and waits for no other, so it may run while one
/// is being captured. The GPU must be current. Tests may run it on the CPU, and with a probe.
double first_use_error(Device device, const Options& options,
                       const std::optional<Probe>& probe = std::nullopt);

/// Checks each GPU once. Throws DeviceError, every time, if its results were wrong.
void require_right_portable_kernel(int gpu);

}  // namespace tilepipe
