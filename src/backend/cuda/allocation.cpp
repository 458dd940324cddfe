#include "backend/cuda/allocation.hpp"

#include "backend/cuda/runtime.hpp"
#include "backend/cuda/streams.hpp"

namespace tilepipe::gpu {

std::shared_ptr<void> allocate(int ordinal, std::size_t bytes) {
  properties(ordinal);  // Throws if there is no such GPU.
  const CurrentDevice current(ordinal);
  const RelaxedCapture relaxed;
  void* data = nullptr;
  require(cudaMalloc(&data, bytes), "allocating GPU memory");
  return {data, [ordinal](void* unused) { release_on(ordinal, [unused] { cudaFree(unused); }); }};
}

void* allocate_mapped(std::size_t bytes) {
  const RelaxedCapture relaxed;
  void* data = nullptr;
  require(cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
          "allocating mapped host memory");
  return data;
}

void copy_and_wait(int ordinal, void* target, const void* source, std::size_t bytes) {
  const CurrentDevice current(ordinal);
  // A plain copy neither waits for non-blocking streams nor finishes before they go on.
  synchronize(ordinal);
  require(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copying memory");
  synchronize(ordinal);
}

void fill_and_wait(int ordinal, void* data, unsigned char byte, std::size_t bytes) {
  const CurrentDevice current(ordinal);
  synchronize(ordinal);
  require(cudaMemset(data, byte, bytes), "filling memory");
  synchronize(ordinal);
}

void copy_on_stream(void* target, const void* source, std::size_t bytes, CUstream_st* stream) {
  const RelaxedCapture relaxed;
  require(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copying memory");
  require(cudaStreamSynchronize(stream), "copying memory");
}

}  // namespace tilepipe::gpu
