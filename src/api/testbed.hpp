// Checked, timed runs on random data: what `bench` and the tuner both do with each way to run.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "plan/probe.hpp"
#include "tune/cache.hpp"
#include "tune/random_block.hpp"
#include "tune/reference.hpp"
#include "tune/timing.hpp"

namespace tilepipe {

/// One random block at one token count. It must outlive its recordings.
class Testbed {
 public:
  Testbed(RandomBlock& block, const Timer& timer, std::int64_t tokens);

  /// Records calls with these options. `forced` replaces the route that they would take.
  Recording record(const Options& options, const std::optional<Tuned>& forced = std::nullopt);
  /// Records calls that run the plan with the probe.
  Recording record_probed(const Options& options, const Plan& plan, const Probe& probe);

  /// Replays the recording over NaN in its output and workspace, where a stale or missing tile
  /// shows: once, or for about `duration_us`. Returns the relative error of the last call.
  double error_of(const Recording& recording, double duration_us = 0);

  [[nodiscard]] double error_limit() const { return reference_.limit(); }

  /// The call whose result is checked.
  [[nodiscard]] const Chain& chain() const { return chain_; }

 private:
  using Call = std::function<void(const Chain&, const Execution&)>;

  Recording record_calls(const Options& options, const Call& call);

  RandomBlock& block_;
  const Timer& timer_;
  int weight_sets_;
  Chain chain_;
  SpotCheck reference_;
  /// A recording keeps the last one of its time. Another is added when a route needs more.
  std::vector<Buffer> workspaces_;
};

}  // namespace tilepipe
