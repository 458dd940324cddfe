// How a call runs. No option changes what it computes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace tilepipe {

/// Who gets the next tile.
enum class Scheduler : std::uint8_t {
  kAuto,
  kSingleTile,  ///< One thread block for each tile.
  kStatic,      ///< Resident blocks take tiles round-robin; launched cooperatively.
  kDynamic,     ///< Resident blocks draw tiles from an atomic counter.
};

/// Which GPU code runs. The CPU back end ignores the choice.
enum class Kernel : std::uint8_t {
  /// The tuned route if there is one, else kHopper on sm_90. Other GPUs take kCublasLt for dense
  /// blocks, and kPortable for experts, for groups and when a scheduler is named.
  kAuto,
  kHopper,    ///< The tile-pipelined kernel for sm_90.
  kCublasLt,  ///< One cuBLASLt call for each GEMM.
  kPortable,  ///< The tile-pipelined kernel for any GPU from sm_80 on.
};

struct Options {
  Scheduler scheduler = Scheduler::kAuto;
  Kernel kernel = Kernel::kAuto;
  /// False runs the same kernel once for each GEMM.
  bool pipelined = true;
  /// The most SMs, or CPU threads, that the call occupies.
  std::optional<int> max_sms = std::nullopt;
  /// How long a tile waits for its input before the call gives up; see check().
  double timeout_s = 10.0;
};

/// "auto", "single_tile", "static" or "dynamic".
std::string_view name(Scheduler scheduler);
/// "auto", "hopper", "cublaslt" or "portable".
std::string_view name(Kernel kernel);

/// The inverses of name(). They throw InvalidArgument, which lists the known names.
Scheduler parse_scheduler(std::string_view text);
Kernel parse_kernel(std::string_view text);

}  // namespace tilepipe
