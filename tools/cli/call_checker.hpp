// Runs calls of a block on changing inputs, and judges every element that they write.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "measure/harness.hpp"
#include "tilepipe/parallel.hpp"

namespace tilepipe::cli {

/// The code under test. It computes the checker's block.
using Subject = std::function<void(const ParallelCall&)>;

/// Input rows repeat after this many, so a short reference serves any token count. It is a prime,
/// so a misplaced tile never holds the right values.
inline constexpr std::int64_t kInputPeriod = 251;

/// One call's input: `tokens` rows from `first_row` on, which is below kInputPeriod.
struct Window {
  std::int64_t first_row = 0;
  std::int64_t tokens = 0;

  friend bool operator==(const Window&, const Window&) = default;
};

inline std::vector<Window> repeated(std::span<const Window> windows, int cycles) {
  std::vector<Window> all;
  for (int cycle = 0; cycle < cycles; ++cycle)
    all.insert(all.end(), windows.begin(), windows.end());
  return all;
}

/// Each check returns its worst relative error against FP32, or throws a WrongResult that says
/// which call and which elements were wrong. Calls on equal windows must also give equal bits, and
/// none may write to the row after its output.
class CallChecker {
 public:
  /// No window has more than the spec's token count.
  CallChecker(Device device, const BlockSpec& spec);

  /// Its weights lie on the host.
  [[nodiscard]] const Chain& chain() const { return chain_; }

  /// Submits all calls before it waits for any.
  double check_calls(const Subject& subject, std::span<const Window> windows);
  /// The same, with each call's output in the place of its input.
  double check_in_place(const Subject& subject, std::span<const Window> windows);
  /// Captures the calls in one graph. Each round changes the inputs and replays it for a while.
  double check_replays(const Subject& subject, std::span<const Window> windows, int rounds);

 private:
  class Outputs;

  /// Row r of x and the residual becomes row r + shift of the period.
  void upload_inputs(std::int64_t shift);
  [[nodiscard]] ParallelCall call_on(const Window& window, const Matrix& out) const;
  [[nodiscard]] double judge(const Outputs& outputs) const;
  [[nodiscard]] double error_of(std::span<const std::uint16_t> result, const Window& window) const;

  Device device_;
  std::int64_t max_tokens_;
  RandomBlock data_;
  Chain chain_;
  std::vector<float> expected_;
  Buffer x_;
  Buffer residual_;
  std::int64_t shift_ = 0;
};

}  // namespace tilepipe::cli
