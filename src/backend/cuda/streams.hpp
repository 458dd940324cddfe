// Streams and events that own themselves. No CUDA types appear here.
#pragma once

#include <memory>

struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to.
struct CUevent_st;   // NOLINT(readability-identifier-naming): what cudaEvent_t points to.

namespace tilepipe::gpu {

using Stream = std::shared_ptr<CUstream_st>;
using Event = std::shared_ptr<CUevent_st>;

/// It does not wait for the default stream.
Stream make_stream(int ordinal);
Event make_event(int ordinal, bool is_timed = false);

void record(const Event& event, CUstream_st* stream);
void wait_for(const Event& event, CUstream_st* stream);

/// Whether a launch on the stream goes into a graph. Its GPU must be current.
bool is_in_capture(CUstream_st* stream);

/// These block the host.
void synchronize(int ordinal);
void synchronize(int ordinal, CUstream_st* stream);

}  // namespace tilepipe::gpu
