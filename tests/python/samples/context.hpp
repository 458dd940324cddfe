// What the manual's C++ samples take as given. Every buffer holds zeros and is large enough for any
// of them. It lies on the CPU, or under nvcc on the GPU.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <tilepipe/tilepipe.hpp>

namespace context {

inline constexpr int tokens = 16;
inline constexpr int hidden = 128;
inline constexpr int intermediate = 256;
inline constexpr int experts = 4;
inline constexpr int top_k = 2;
inline constexpr int n = intermediate;
inline constexpr int k = hidden;
inline constexpr std::size_t kBufferBytes = std::size_t{1} << 20;

inline CUstream_st* const stream = nullptr;

#ifdef __CUDACC__
inline constexpr tilepipe::Device device = tilepipe::Device::cuda(0);
inline constexpr int tiles = 64;

inline void* allocate(std::size_t bytes) {
  void* data = nullptr;
  if (cudaMalloc(&data, bytes) != cudaSuccess) std::abort();
  cudaMemset(data, 0, bytes);
  return data;
}

__device__ inline void blur_tile(int tile, const float* input, float* output) {
  const int index = tile * 256 + static_cast<int>(threadIdx.x);
  output[index] = (input[max(index - 8, 0)] + input[min(index + 8, tiles * 256 - 1)]) / 2;
}
#else
inline constexpr tilepipe::Device device = tilepipe::Device::cpu();

inline void* allocate(std::size_t bytes) {
  return std::calloc(bytes, 1);
}
#endif

inline constexpr tilepipe::Device first_device = device;
inline constexpr tilepipe::Device second_device = device;
inline tilepipe::Execution execution{.device = device, .stream = stream};

inline float* buffer() {
  return static_cast<float*>(allocate(kBufferBytes));
}

inline float* const x = buffer();
inline float* const h = buffer();
inline float* const y = buffer();
inline float* const gate = buffer();
inline float* const up = buffer();
inline float* const gate_up = buffer();
inline float* const down = buffer();
inline float* const up_bytes = buffer();
inline float* const up_scales = buffer();
inline float* const weight = buffer();
inline float* const bytes = buffer();
inline float* const scales = buffer();
inline float* const floats = buffer();
inline float* const ids = buffer();
inline float* const weights = buffer();

}  // namespace context
