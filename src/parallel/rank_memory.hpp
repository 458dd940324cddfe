// Memory that all ranks on a host can reach: by CUDA IPC, or as shared memory on the CPU.
#pragma once

#include <memory>

#include "parallel/ranks.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe {

/// The devices cannot reach one another's memory after all. Every rank throws it at the same point.
class LinkError : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// CUDA IPC exposes whole blocks of this size, so a shared allocation must fill its own.
inline constexpr std::size_t kSharedUnitBytes = std::size_t{2} << 20;

/// Its first `zeroed_bytes` hold zeros.
std::shared_ptr<void> allocate_zeroed(Device device, std::size_t bytes, std::size_t zeroed_bytes);

/// Each rank allocates its own so, and maps the others'. Returns them all. Throws LinkError.
std::vector<std::shared_ptr<void>> share_memory(Device device, Ranks& ranks,
                                                const std::vector<std::size_t>& bytes_by_rank,
                                                std::size_t zeroed_bytes);

}  // namespace tilepipe
