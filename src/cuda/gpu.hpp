// Which GPUs there are. No CUDA types appear here, and a build without CUDA finds none.
#pragma once

#include <string>

#include "tilepipe/options.hpp"

namespace tilepipe::gpu {

inline constexpr int kHopperCapability = 90;
inline constexpr int kBlackwellCapability = 100;

struct Properties {
  std::string name;
  int sms = 0;
  int compute_capability = 0;

  [[nodiscard]] bool is_hopper() const { return compute_capability == kHopperCapability; }
};

/// Never throws: zero without a driver, a GPU or a CUDA build.
int count();
/// Why count() is zero, in words for the user.
std::string why_unavailable();
/// Throws InvalidArgument for an ordinal that does not exist.
const Properties& properties(int ordinal);

/// Whether TILEPIPE_PORTABLE is 1, which makes Kernel::kAuto stand for Kernel::kPortable on any
/// GPU.
bool prefers_portable();

/// The kernel of ours that runs a call's plans on this card: kHopper or kPortable.
inline Kernel own_kernel(const Properties& card, Kernel asked) {
  const bool is_portable = asked == Kernel::kPortable || !card.is_hopper() ||
                           (asked == Kernel::kAuto && prefers_portable());
  return is_portable ? Kernel::kPortable : Kernel::kHopper;
}

}  // namespace tilepipe::gpu
