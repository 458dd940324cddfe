// Ties the library's state to the graphs that use it. It exists only in builds with CUDA.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <shared_mutex>

namespace tilepipe::gpu {

/// All zeros for a stream that is not being captured.
struct Capture {
  std::uint64_t id = 0;  ///< No two captures have the same.
  cudaGraph_t graph = nullptr;
};

Capture capture_of(cudaStream_t stream);

/// Runs `callback` once the graph, its copies and their launches are all gone. It runs on a thread
/// of the driver's, and may not call CUDA.
void after_graph(cudaGraph_t graph, std::function<void()> callback);

/// Holds `object` until then. Its destructor may call CUDA.
void keep_alive(cudaGraph_t graph, std::shared_ptr<const void> object);

/// Lets a thread of the library's own touch what CUDA holds. The lock is empty once the process is
/// exiting, and until it is released CUDA does not shut down. CUDA must have started.
std::shared_lock<std::shared_mutex> delay_exit();

}  // namespace tilepipe::gpu
