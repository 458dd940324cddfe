// Which GPUs there are. No CUDA types appear here, and a build without CUDA finds none.
#pragma once

#include <string>

#include "tilepipe/options.hpp"

namespace tilepipe::gpu {

inline constexpr int kAmpereCapability = 80;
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

/// The kernel as asked, except that TILEPIPE_PORTABLE=1 turns kAuto into kPortable.
Kernel wanted_kernel(Kernel asked);

/// The kernel of ours that runs a call's plans on this card: kHopper or kPortable.
inline Kernel own_kernel(const Properties& card, Kernel asked) {
  return card.is_hopper() && wanted_kernel(asked) != Kernel::kPortable ? Kernel::kHopper
                                                                       : Kernel::kPortable;
}

}  // namespace tilepipe::gpu
