#include "backend/cuda/graphs.hpp"

#include <cstdlib>
#include <mutex>
#include <thread>

#include "backend/cuda/runtime.hpp"
#include "backend/gpus.hpp"

namespace tilepipe::gpu {
namespace {

struct ExitGuard {
  std::shared_mutex mutex;
  bool is_exiting = false;
};

/// Its handler is registered after CUDA's own, and so runs before that.
ExitGuard& exit_guard() {
  static ExitGuard* const guard = [] {
    std::atexit([] {
      if (is_forked_child()) return;  // The lock may belong to a thread of the parent.
      const std::scoped_lock lock(exit_guard().mutex);
      exit_guard().is_exiting = true;
    });
    return new ExitGuard;
  }();
  return *guard;
}

}  // namespace

Capture capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  require(cudaStreamGetCaptureInfo(stream, &status, &id, &graph), "asking about the stream");
  if (status == cudaStreamCaptureStatusInvalidated) {
    require(cudaErrorStreamCaptureInvalidated, "adding to a graph");
  }
  return status == cudaStreamCaptureStatusActive ? Capture{id + 1, graph} : Capture{};
}

void after_graph(cudaGraph_t graph, std::function<void()> callback) {
  using Callback = std::function<void()>;
  auto owned = std::make_unique<Callback>(std::move(callback));
  const auto run = [](void* pointer) {
    (*std::unique_ptr<Callback>(static_cast<Callback*>(pointer)))();
  };
  cudaUserObject_t object = nullptr;
  require(cudaUserObjectCreate(&object, owned.get(), run, 1, cudaUserObjectNoDestructorSync),
          "tying state to a graph");
  static_cast<void>(owned.release());
  require(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
          "tying state to a graph");
}

void keep_alive(cudaGraph_t graph, std::shared_ptr<const void> object) {
  exit_guard();
  after_graph(graph, [held = new auto(std::move(object))] {
    if (!delay_exit()) return;
    std::thread([held] {
      if (const auto lock = delay_exit()) delete held;
    }).detach();
  });
}

std::shared_lock<std::shared_mutex> delay_exit() {
  if (is_forked_child()) return {};
  std::shared_lock lock(exit_guard().mutex);
  if (exit_guard().is_exiting) lock.unlock();
  return lock;
}

}  // namespace tilepipe::gpu
