#include "backend/cuda/serial_order.hpp"

#include <mutex>
#include <vector>

#include "backend/cuda/runtime.hpp"
#include "tilepipe/errors.hpp"

namespace tilepipe::gpu {

SerialOrder::SerialOrder(int ordinal) : ordinal_(ordinal), ended_(make_event(ordinal)) {}

void SerialOrder::run(std::span<SerialOrder* const> orders, int home, cudaStream_t stream,
                      const Capture& capture, const std::function<void()>& submit) {
  std::vector<std::unique_lock<std::mutex>> locks;
  for (SerialOrder* order : orders) {
    locks.emplace_back(order->mutex_);
    order->enter(stream, capture);
  }
  // What a failed call has already submitted must still precede the next.
  run_and_finish(submit, [&] {
    for (SerialOrder* order : orders) order->leave(home, stream, capture);
  });
}

void SerialOrder::wait() const {
  release_on(ordinal_, [&] { cudaEventSynchronize(ended_.get()); });
}

void SerialOrder::enter(cudaStream_t stream, const Capture& capture) {
  if (const auto found = captures_.find(capture.id); found != captures_.end()) {
    return wait_for(found->second.ended, stream);
  }
  const unsigned flags = capture.graph == nullptr ? cudaEventWaitDefault : cudaEventWaitExternal;
  require(cudaStreamWaitEvent(stream, ended_.get(), flags), "waiting for earlier calls");
}

void SerialOrder::leave(int home, cudaStream_t stream, const Capture& capture) {
  if (capture.graph == nullptr) {
    if (home == ordinal_) return record(ended_, stream);
    const Event at_home = make_event(home);
    record(at_home, stream);
    const CurrentDevice current(ordinal_);
    if (!relay_) relay_ = make_stream(ordinal_);
    wait_for(at_home, relay_.get());
    return record(ended_, relay_.get());
  }

  const Event ended = make_event(home);
  record(ended, stream);
  // CUDA does not say when a capture has ended, so the oldest are taken to have.
  constexpr std::size_t kMostCaptures = 64;
  if (captures_.size() > kMostCaptures && !captures_.contains(capture.id)) {
    captures_.erase(captures_.begin());
  }
  InGraph& in_graph = captures_[capture.id];
  in_graph.ended = ended;

  // One node beside the stream serves the whole graph, so no later node waits for it.
  constexpr std::string_view kAction = "ordering a graph's replays";
  if (in_graph.record_node == nullptr) {
    const CurrentDevice current(ordinal_);
    keep_alive(capture.graph, ended_);
    require(
        cudaGraphAddEventRecordNode(&in_graph.record_node, capture.graph, nullptr, 0, ended_.get()),
        kAction);
  }
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  require(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &last, &edges, &count),
          kAction);
  for (const cudaGraphNode_t& node : std::span(last, count)) {
    // A stream that has only waited since the last call still lists that call's nodes.
    if (!in_graph.linked.insert(node).second) continue;
    require(cudaGraphAddDependencies(capture.graph, &node, &in_graph.record_node, nullptr, 1),
            kAction);
  }
}

void run_and_finish(const std::function<void()>& work, const std::function<void()>& finish) {
  try {
    work();
  } catch (...) {
    try {
      finish();
    } catch (const DeviceError&) {  // It most likely follows from the first.
    }
    throw;
  }
  finish();
}

}  // namespace tilepipe::gpu
