#pragma once

#include "tilepipe/devices.hpp"

namespace tilepipe {

/// Whose memory a processor uses.
inline Device memory_of(const Processor& processor) {
  const auto* partition = std::get_if<Partition>(&processor);
  return partition != nullptr ? Device::cuda(partition->gpu()) : std::get<Device>(processor);
}

namespace gpu {
/// As partitions(), for a count of one or more.
std::vector<Partition> split(int count, int gpu);
}  // namespace gpu

}  // namespace tilepipe
