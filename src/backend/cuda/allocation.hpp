// GPU memory, and host memory that GPUs can reach. No CUDA types appear here.
#pragma once

#include <cstddef>
#include <memory>

struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to.

namespace tilepipe::gpu {

/// Both may be called while a stream is being captured.
std::shared_ptr<void> allocate(int ordinal, std::size_t bytes);
/// It is never freed: that would wait for the GPU, and a graph may still point to it.
void* allocate_mapped(std::size_t bytes);

/// These wait for all the GPU's work, before and after their own.
void copy_and_wait(int ordinal, void* target, const void* source, std::size_t bytes);
void fill_and_wait(int ordinal, void* data, unsigned char byte, std::size_t bytes);

/// This waits only for the stream, so another may be being captured.
void copy_on_stream(void* target, const void* source, std::size_t bytes, CUstream_st* stream);

}  // namespace tilepipe::gpu
