// A kernel that has never run on a kind of GPU is compared with the CPU back end before it is used.
#pragma once

#include <optional>

#include "backend/actions.hpp"

namespace tilepipe {

/// The worst relative error of a few small calls of every operation, against the CPU back end. It
/// waits for no stream but its own, so another may be being captured.
double first_use_error(Device device, const Options& options,
                       const std::optional<Probe>& probe = std::nullopt);

/// Throws DeviceError if the program launches such a kernel, and that fails. Each GPU is tried
/// once.
void check_first_use(const Program& program);

}  // namespace tilepipe
