// Checked, timed runs of any operation: what the command, the studies and the tuner all use.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "measure/operation.hpp"

namespace tilepipe {

class WrongResult : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Measurement {
  Route route = {};
  std::string choice = {};  ///< The plan or cuBLASLt's algorithms, in words.
  bool dequantizes = false;
  double error_limit = 0;
  double error = 0;  ///< Relative to the FP32 reference.
  double latency_us = 0;

  [[nodiscard]] bool passed() const { return error < error_limit; }
  /// Throws WrongResult unless it passed.
  void require_passed() const;
};

/// The recorded calls of one configuration. It keeps alive all that they use.
struct Candidate {
  std::shared_ptr<const Operation> operation;
  /// Fills what else the calls write with NaN.
  std::function<void()> poison;
  Measurement description;  ///< All but the error and the latency.
  Recording replay;

  /// Replays it over NaN, where a stale or missing tile shows: once, or for about `warm_up_us`. The
  /// error is that of the last call.
  [[nodiscard]] Measurement verify(double warm_up_us = 0) const;
};

/// Times the candidates in interleaved rounds, and then verifies each. Throws if one of their calls
/// missed a deadline.
std::vector<Measurement> measure(const std::vector<Candidate>& candidates,
                                 const Effort& effort = {}, double warm_up_us = 0);

class Harness {
 public:
  /// Candidates that are compared with one another share a timer.
  Harness(Operation operation, Timer timer);
  explicit Harness(const Operation& operation)
      : Harness(operation, Timer(operation.operands.device)) {}

  [[nodiscard]] const Operation& operation() const { return *operation_; }
  [[nodiscard]] const Timer& timer() const { return timer_; }
  /// How calls with these options would run.
  [[nodiscard]] Measurement describe(const Options& options) const;
  /// The least time that the hardware allows. Nothing on the CPU.
  [[nodiscard]] std::optional<double> floor_us() const;

  /// Each of these records one call for each weight set, and runs them.
  Candidate record(const Options& options, const Overrides& overrides = {});
  /// `choice` replaces the route that the calls would take.
  Candidate record_choice(const Options& options, const Tuned& choice);
  /// The buffer gets the times of the last call's tasks. The options must lead to our own kernel.
  std::pair<Candidate, TraceBuffer> record_traced(const Options& options);
  /// For calls that compute the operation's result by other means.
  [[nodiscard]] Candidate record_calls(const TimedCall& call, std::function<void()> poison) const;

 private:
  Candidate record_with(const Options& options, const Operation::Function<void, int>& call);

  std::shared_ptr<const Operation> operation_;
  Timer timer_;
  /// Candidates share it, until one needs more.
  Buffer workspace_;
};

}  // namespace tilepipe
