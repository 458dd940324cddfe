// Checks a block's setup, and finds out what its devices can do.
#pragma once

#include <string>

#include "backend/processor.hpp"
#include "parallel/capabilities.hpp"
#include "parallel/overrides.hpp"
#include "parallel/ranks.hpp"

namespace tilepipe {

/// This process's devices.
std::vector<Processor> own_devices(const ParallelSetup& setup);

/// With the SMs or threads that one of so many devices has.
Options options_on(const Processor& processor, Options options, int devices);

/// Throws InvalidArgument for a block that cannot be built anywhere.
void validate(const Chain& chain, const ParallelSetup& setup);

/// All that two ranks, or two blocks that share a workspace, must have in common.
std::string describe(const Chain& chain, const ParallelSetup& setup);

/// The same on all ranks. No transfer and no NCCL communicator has been tried yet.
DeviceFacts survey(const ParallelSetup& setup, const BuildOverrides& overrides, Ranks& ranks);

}  // namespace tilepipe
