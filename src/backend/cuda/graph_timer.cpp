#include "backend/cuda/graph_timer.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/buffer.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/streams.hpp"
#include "kernels/measuring.hpp"

namespace tilepipe::gpu {
namespace {

/// A shorter graph would time the gap between graph launches, so its calls are repeated.
constexpr double kShortestGraphUs = 100;
/// A longer graph needs no untimed replay to hide the latency of its launch.
constexpr double kLongGraphUs = 5e3;
constexpr int kTimedSpacers = 100;

using Call = std::function<void(CUstream_st*, int)>;

struct Graph {
  std::shared_ptr<CUgraphExec_st> executable;
  int calls = 0;
  double replay_us = 0;
};

}  // namespace

class GraphTimer {
 public:
  /// The GPU must be current.
  GraphTimer(int ordinal, bool in_lockstep)
      : ordinal_(ordinal),
        in_lockstep_(in_lockstep),
        spacer_counter_(Device::cuda(ordinal), sizeof(unsigned)) {
    spacer_counter_.fill(0);
    const Graph spacers = record(kTimedSpacers, [](CUstream_st* /*stream*/, int /*index*/) {});
    std::array<double, 3> samples{};
    for (double& sample : samples) sample = call_us(spacers, 1e3);
    std::sort(samples.begin(), samples.end());
    spacer_us_ = samples[1];
  }

  Graph record(int calls, const Call& call) {
    const CurrentDevice current(ordinal_);
    // The stream is ordered after no other, and the operands may still be being written.
    require(cudaDeviceSynchronize(), "waiting for earlier work");
    submit(call, 0);  // Loads modules and shows errors outside the capture.
    Graph graph = capture(calls, 1, call);
    if (graph.replay_us < kShortestGraphUs && !in_lockstep_) {
      const double repeats = std::ceil(kShortestGraphUs / std::max(graph.replay_us, 1.0));
      graph = capture(calls, static_cast<int>(repeats), call);
    }
    return graph;
  }

  double call_us(const Graph& graph, double duration_us) {
    const CurrentDevice current(ordinal_);
    const int replays = std::max(1, static_cast<int>(duration_us / graph.replay_us));
    // This keeps the GPU busy while the timed replays are queued.
    if (duration_us > 0 && graph.replay_us < kLongGraphUs) launch(graph);
    return replay_us(graph, replays) / graph.calls - spacer_us_;
  }

 private:
  void submit(const Call& call, int index) {
    call(stream_.get(), index);
    require(kernels::launch_spacer(static_cast<unsigned*>(spacer_counter_.data()), stream_.get()),
            "launching the spacer");
  }

  Graph capture(int calls, int repeats, const Call& call) {
    require(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal),
            "starting a capture");
    cudaGraph_t captured = nullptr;
    try {
      for (int i = 0; i < calls * repeats; ++i) submit(call, i % calls);
    } catch (...) {
      // The stream must leave capture mode to serve the next recording.
      if (cudaStreamEndCapture(stream_.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
      cudaGetLastError();
      throw;
    }
    require(cudaStreamEndCapture(stream_.get(), &captured), "ending a capture");
    const std::shared_ptr<CUgraph_st> owner(captured, cudaGraphDestroy);

    cudaGraphExec_t executable = nullptr;
    require(cudaGraphInstantiate(&executable, captured, 0), "instantiating a graph");
    Graph graph{.executable = {executable, cudaGraphExecDestroy}, .calls = calls * repeats};
    require(cudaGraphUpload(executable, stream_.get()), "uploading a graph");
    graph.replay_us = replay_us(graph, 1);
    return graph;
  }

  void launch(const Graph& graph) {
    require(cudaGraphLaunch(graph.executable.get(), stream_.get()), "launching a graph");
  }

  double replay_us(const Graph& graph, int replays) {
    require(cudaEventRecord(start_.get(), stream_.get()), "recording an event");
    for (int i = 0; i < replays; ++i) launch(graph);
    require(cudaEventRecord(stop_.get(), stream_.get()), "recording an event");
    require(cudaEventSynchronize(stop_.get()), "running timed calls");
    float elapsed_ms = 0;
    require(cudaEventElapsedTime(&elapsed_ms, start_.get(), stop_.get()), "reading a time");
    return 1e3 * elapsed_ms / replays;
  }

  int ordinal_;
  bool in_lockstep_;
  Buffer spacer_counter_;
  Stream stream_ = make_stream(ordinal_);
  Event start_ = make_event(ordinal_, /*is_timed=*/true);
  Event stop_ = make_event(ordinal_, /*is_timed=*/true);
  double spacer_us_ = 0;
};

std::shared_ptr<GraphTimer> make_graph_timer(int ordinal, bool in_lockstep) {
  const CurrentDevice current(ordinal);
  return std::make_shared<GraphTimer>(ordinal, in_lockstep);
}

std::function<double(double)> record_graph(const std::shared_ptr<GraphTimer>& timer, int calls,
                                           const Call& call) {
  // The graph points into whatever the call owns, so it keeps a copy of the call.
  return [timer, call, graph = timer->record(calls, call)](double duration_us) {
    return timer->call_us(graph, duration_us);
  };
}

bool is_capturing(int ordinal, CUstream_st* stream) {
  const CurrentDevice current(ordinal);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(stream, &status);
  // The default stream answers so while a stream that it waits for is being captured.
  if (error == cudaErrorStreamCaptureImplicit) {
    cudaGetLastError();
    return true;
  }
  require(error, "asking whether the stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace tilepipe::gpu
