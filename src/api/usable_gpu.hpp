// The GPUs for which the library holds no code at all.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>
#include <string_view>

#include "core/refuse.hpp"
#include "cuda/gpu.hpp"

namespace tilepipe {

inline std::optional<std::string> why_too_old(const gpu::Properties& card) {
  const int capability = card.compute_capability;
  if (capability >= gpu::kAmpereCapability) return std::nullopt;
  return fmt::format("{} has compute capability {}.{}, but tilepipe needs 8.0 or later", card.name,
                     capability / 10, capability % 10);
}

/// Throws InvalidArgument for a GPU that is not there, or is too old.
inline const gpu::Properties& usable_gpu(std::string_view operation, Device device) {
  const gpu::Properties& card = gpu::properties(device.gpu);
  if (const auto reason = why_too_old(card)) refuse(operation, "{}", *reason);
  return card;
}

}  // namespace tilepipe
