#include "backend/cuda/streams.hpp"

#include "backend/cuda/graphs.hpp"
#include "backend/cuda/runtime.hpp"

namespace tilepipe::gpu {

Stream make_stream(int ordinal) {
  const CurrentDevice current(ordinal);
  const RelaxedCapture relaxed;
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, [ordinal](cudaStream_t unused) {
            release_on(ordinal, [unused] { cudaStreamDestroy(unused); });
          }};
}

Event make_event(int ordinal, bool is_timed) {
  const CurrentDevice current(ordinal);
  cudaEvent_t event = nullptr;
  require(cudaEventCreateWithFlags(&event, is_timed ? cudaEventDefault : cudaEventDisableTiming),
          "creating an event");
  return {event, [ordinal](cudaEvent_t unused) {
            release_on(ordinal, [unused] { cudaEventDestroy(unused); });
          }};
}

void record(const Event& event, CUstream_st* stream) {
  require(cudaEventRecord(event.get(), stream), "recording an event");
}

void wait_for(const Event& event, CUstream_st* stream) {
  require(cudaStreamWaitEvent(stream, event.get()), "ordering two streams");
}

bool is_in_capture(CUstream_st* stream) {
  return capture_of(stream).graph != nullptr;
}

void synchronize(int ordinal) {
  const CurrentDevice current(ordinal);
  require(cudaDeviceSynchronize(), "waiting for the GPU");
}

void synchronize(int ordinal, CUstream_st* stream) {
  const CurrentDevice current(ordinal);
  require(cudaStreamSynchronize(stream), "waiting for a stream");
}

}  // namespace tilepipe::gpu
