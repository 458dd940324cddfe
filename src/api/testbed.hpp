// Checked, timed runs on random data: what `bench` and the tuner both do with each way to run.
#pragma once

#include <cstdint>
#include <optional>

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

  /// Replays the recording over NaN in its output and workspace, where a stale or missing tile
  /// shows. Returns the relative error.
  double error_of(const Recording& recording);

  /// The call whose result is checked.
  [[nodiscard]] const Chain& chain() const { return chain_; }

 private:
  RandomBlock& block_;
  const Timer& timer_;
  int weight_sets_;
  Chain chain_;
  SpotCheck reference_;
  Buffer workspace_;
};

}  // namespace tilepipe
