// The streams or threads of a parallel block.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backend/actions.hpp"
#include "tilepipe/devices.hpp"

namespace tilepipe {

class Queues {
 public:
  using RunStep = std::function<void(int index, CUstream_st* stream)>;

  virtual ~Queues() = default;

  /// Runs `call` after all earlier parallel calls and replays on these devices. A graph that
  /// captures it keeps `owner` alive. The caller's GPU must be current.
  virtual void take_turn(CUstream_st* stream, std::shared_ptr<const void> owner,
                         const std::function<void()>& call) = 0;

  /// Within a turn, runs steps [first, end) on their queues, after the work on `origin` and before
  /// its later work.
  virtual void fork_and_join(const Program& program, int first, int end, CUstream_st* origin,
                             const RunStep& run) = 0;

  /// Blocks until all calls and replays have ended. It never throws or disturbs a capture.
  virtual void wait() const = 0;

  /// That of a device, for calls outside captures. It is null for threads and for a rank.
  [[nodiscard]] virtual CUstream_st* stream_of(int device) const = 0;
};

struct QueueSetup {
  /// Those of this process. The first holds the caller's tensors.
  std::vector<Processor> devices;
  /// Each of those has none, one for its kernels, or one for its copy engine too.
  int queues_per_device = 1;
  /// Later devices get streams of a higher priority.
  bool favours_later = false;
};

namespace cpu {
std::unique_ptr<Queues> make_queues();
}
namespace gpu {
/// It also loads the small kernels of parallel calls.
std::unique_ptr<Queues> make_queues(const QueueSetup& setup);
}  // namespace gpu

}  // namespace tilepipe
