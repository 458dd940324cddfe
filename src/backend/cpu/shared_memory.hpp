// Memory that the processes of one host share. Both functions throw DeviceError.
#pragma once

#include <array>
#include <cstddef>
#include <memory>

namespace tilepipe::cpu {

using SharedName = std::array<char, 64>;

struct SharedMemory {
  std::shared_ptr<void> mapping;
  /// Others can open the memory while this lives. The mappings outlast it.
  std::shared_ptr<const SharedName> name;
};

/// Filled with zeros.
SharedMemory create_shared_memory(std::size_t bytes);
std::shared_ptr<void> open_shared_memory(const SharedName& name, std::size_t bytes);

}  // namespace tilepipe::cpu
