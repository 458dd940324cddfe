// Orders work that must never overlap, whichever streams, threads and graphs it comes from. It
// exists only in builds with CUDA.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>

#include "backend/cuda/graphs.hpp"
#include "backend/cuda/streams.hpp"

namespace tilepipe::gpu {

/// Work runs in the order in which the host submits it, and a graph counts when it is launched: its
/// first piece waits for an event that its last one records.
class SerialOrder {
 public:
  explicit SerialOrder(int ordinal);

  /// Runs `submit`, whose work on `stream` follows all earlier work of these orders. They are
  /// locked in turn, so all callers list them in one order. `home`, the stream's GPU, is current.
  static void run(std::span<SerialOrder* const> orders, int home, cudaStream_t stream,
                  const Capture& capture, const std::function<void()>& submit);

  /// Blocks until all its work has ended. It never throws or disturbs a capture.
  void wait() const;

 private:
  struct InGraph {
    Event ended;  ///< It means nothing outside the capture that recorded it.
    cudaGraphNode_t record_node = nullptr;
    std::set<cudaGraphNode_t> linked;  ///< To that node.
  };

  void enter(cudaStream_t stream, const Capture& capture);
  void leave(int home, cudaStream_t stream, const Capture& capture);

  int ordinal_;
  std::mutex mutex_;
  Event ended_;
  Stream relay_;  ///< Only a stream of its own GPU can record `ended_`.
  std::map<std::uint64_t, InGraph> captures_;
};

/// Runs `work` and then `finish`, even if `work` throws. The first exception wins.
void run_and_finish(const std::function<void()>& work, const std::function<void()>& finish);

}  // namespace tilepipe::gpu
