// Which GPUs there are. No CUDA types appear here, and a build without CUDA finds none.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tilepipe/operations.hpp"

struct CUctx_st;  // NOLINT(readability-identifier-naming): what CUcontext points to.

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
/// CUDA was started by a parent of this process. All that it made is the parent's, and it is not
/// safe even to free it.
bool is_forked_child();
/// Why count() is zero, in words for the user.
std::string why_unavailable();
/// Throws InvalidArgument for an ordinal that does not exist.
const Properties& properties(int ordinal);

/// For the GPUs for which the library holds no code at all.
std::optional<std::string> why_too_old(const Properties& card);

/// The SMs that a call on a GPU may occupy.
int allowed_sms(const Execution& execution);

/// Makes a GPU current, and puts the caller's back afterwards. It does nothing for the CPU's -1.
class CurrentDevice {
 public:
  explicit CurrentDevice(int ordinal);
  ~CurrentDevice();
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  std::optional<CUctx_st*> previous_;
};

/// The GPUs that this process can use, or why there are none. It is asked once.
struct Inventory {
  std::vector<Properties> gpus = {};
  std::string why_empty = {};
};
Inventory take_inventory();

}  // namespace tilepipe::gpu
