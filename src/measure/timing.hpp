// How tilepipe times calls, for the command line and the tuner alike.
#pragma once

#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "tilepipe/operations.hpp"

namespace tilepipe {

namespace gpu {
class GraphTimer;
}

class Stopwatch {
 public:
  [[nodiscard]] double elapsed_s() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  [[nodiscard]] double elapsed_us() const { return 1e6 * elapsed_s(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Submits one call that reads the given weight set. On the CPU the stream is null.
using TimedCall = std::function<void(CUstream_st* stream, int weight_set)>;

/// Replays the recorded calls in order for about `duration_us`, or just once for zero. It waits for
/// them, and returns the microseconds that one call took.
using Recording = std::function<double(double duration_us)>;

/// On a GPU, calls are replayed from a CUDA graph, so host time does not count. A tiny kernel
/// parts them, as other layers would in a model, and its time is subtracted. On the CPU they are
/// timed by the wall clock. One thread at a time may use a timer and its recordings.
class Timer {
 public:
  /// In lockstep, the number of calls that record() makes does not depend on how long they take, so
  /// several processes can time calls that wait for one another. Replay those for zero time.
  explicit Timer(Device device, bool in_lockstep = false);

  /// Records one call for each weight set, and runs them. Whatever `call` refers to must outlive
  /// the result; the timer need not. Rotating through enough sets keeps the weights out of L2.
  [[nodiscard]] Recording record(int weight_sets, const TimedCall& call) const;

 private:
  std::shared_ptr<gpu::GraphTimer> graphs_;
};

struct Effort {
  int rounds = 9;
  /// How long each recording runs in each round.
  double round_us = 4e3;
  /// No round after the third starts once the calls have taken this long.
  double limit_s = std::numeric_limits<double>::infinity();
};

/// The median microseconds per call of each recording. They take turns in every round, so that a
/// drifting clock or temperature affects them alike.
std::vector<double> compare(std::span<const Recording> recordings, const Effort& effort = {});

/// The median microseconds of one call on its own.
double time_us(Device device, int weight_sets, const TimedCall& call, const Effort& effort = {});

}  // namespace tilepipe
