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

/// Which GPU code runs. The CPU back end follows the plans of kDecode or else of kHopper.
enum class Kernel : std::uint8_t {
  /// The tuned route if there is one, else on sm_90 the one expected to be fastest. Other GPUs take
  /// kCublasLt for dense blocks, and kPortable for experts, for groups and with a named scheduler.
  kAuto,
  kHopper,    ///< The tile-pipelined kernel for sm_90.
  kCublasLt,  ///< One cuBLASLt call for each GEMM.
  kPortable,  ///< The tile-pipelined kernel for any GPU from sm_80 on.
  kDecode,    ///< The sm_90 kernel for up to 64 tokens. What it cannot take runs on kHopper.
};

/// What follows when a wait misses its deadline.
enum class OnTimeout : std::uint8_t {
  /// The call throws TimeoutError on the CPU, and the next one does on a GPU. In a graph's replay
  /// the kernel fails, which ends the CUDA context.
  kError,
  kNan,  ///< The unfinished output holds NaN, and only check() throws.
};

/// The default limit of a wait for a CPU thread or another device, which other work can hold up.
inline constexpr double kLongTimeoutS = 600;
/// That of a wait within one launch on a GPU. It only ever waits for blocks that are running.
inline constexpr double kLaunchTimeoutS = 10;

struct Options {
  Scheduler scheduler = Scheduler::kAuto;
  Kernel kernel = Kernel::kAuto;
  /// False runs the same kernel once for each GEMM.
  bool pipelined = true;
  /// The most SMs, or CPU threads, that the call occupies.
  std::optional<int> max_sms = std::nullopt;
  /// How long one wait lasts before the call gives up, not counting time spent suspended.
  std::optional<double> timeout_s = std::nullopt;
  OnTimeout on_timeout = OnTimeout::kError;
  /// A row has the same bits at any token count and position. Such a call takes neither the decode
  /// kernel, cuBLASLt nor a tuned plan.
  bool batch_invariant = false;

  friend bool operator==(const Options&, const Options&) = default;
};

/// "auto", "single_tile", "static" or "dynamic".
std::string_view name(Scheduler scheduler);
/// "auto", "hopper", "cublaslt", "portable" or "decode".
std::string_view name(Kernel kernel);
/// "error" or "nan".
std::string_view name(OnTimeout on_timeout);

/// The inverses of name(). They throw InvalidArgument, which lists the known names.
Scheduler parse_scheduler(std::string_view text);
Kernel parse_kernel(std::string_view text);
OnTimeout parse_on_timeout(std::string_view text);

}  // namespace tilepipe
